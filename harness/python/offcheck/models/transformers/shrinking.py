"""Smaller values for the fields of a configuration, chosen by their names."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from offcheck.models.transformers.fields import parts
from offcheck.models.transformers.layers import fewer_layers
from offcheck.models.transformers.small import SMALL
from offcheck.wire import Json

LAYERS, VOCABULARY = 3, 128


@dataclass(frozen=True)
class Scale:
    """A positive number is a cap, which keeps equal widths equal. A negative one divides, keeping ratios."""

    width: int
    heads: int
    head_width: int
    patch: int = 4


SCALES = (Scale(32, 2, 16), Scale(-16, -4, -4, 16), Scale(128, 2, 64, 16), Scale(-8, -1, -8, 16))
# The first that matches counts.
CAPS = {
    # Periods shrink with the depth, or what happens every nth layer would never happen.
    r"(_every|_interval|_period|_freq|layer_step|window_pattern)$|layer_group_size|per_attn_res_block": 2,
    r"layer_offset$|first_k_dense|dense_layers$|full_attention_layers$|^(n|topk)_group$|num_expert_group": 1,
    r"experts_per_tok|moe_top_?k|moe_k$|^top_k|max_window_layers|layer_end_index|^o_groups$": 2,
    r"(num|n)_(\w+_)?experts$|zero_expert_num|^num_(codebooks|quantizers)$|^n_codebooks$": 4,
    r"^depths?$|_blocks$|blocks_per_stage|block_repeats|numb_of_layers|^n_groups$|_groups$": 2,
    r"vocab_size(_per_layer_input|_base)?$|_vocab$|^num_(embeddings|hash_buckets)$": VOCABULARY,
    r"^num_(\w+_)?(labels|classes)$|^num_(query_tokens|(\w+_)?latents)$|resampler_(n|num)_latents": 4,
    r"^num_frames$|frames_per_clip|^(sliding_window|attention_window)(_size)?$": 4,
    r"^num_(queries|denoising|detection_tokens)$|num_proposals$|chunk_size$|^num_conv_pos_embeddings$": 8,
    r"^codebook_size$|codevectors_per_group|state_size$|_d_state$|^position_buckets$": 16,
    r"max_(\w+_)?position_embeddings$|^n_(positions|ctx)$|max_(target|text|speech)_positions|max_seq_len": 128,
    r"max_source_positions": 16,
}
HEAD_WIDTH = r"head_?dim|d_head|dim_head|^d_kv$|head_size|kv_channels|^rotary_dim$"
HEADS = r"heads?(_per_layer|_per_stage)?$"
WIDTH = (
    r"(hidden|intermediate|embed|embedding|emb|ffn|proj|projection|feed_forward|bottleneck)_sizes?|_dims?$|^dim$"
    r"|^d_(model|ff|inner|embed|latents)$|n_embd|n_inner|^dff$|_rank$|_width$|_channels?$|d_ssm|^dim_(ff|feed)"
    r"|_units$|_dimension$|_dim_per_stage|channel_list|(fpn|mask)_feature_size|(output|input)_size$|_lowrank$"
)
# These say how wide the data is, or are not sizes at all.
KEPT = r"^num_channels$|feature_projection_input_dim|^(image|pos_emb|temperature)_width$|patch_dim$"
TOKEN = re.compile(r"token_(ids?|index)$|^(pad|mask|unk|bos|eos)_index|_(start|end|patch|newline|[be]os)_id$")
# Where these are narrower than the hidden size, the model has a projection between the two.
NARROW = ("embedding_size", "intra_bottleneck_size", "word_embed_proj_dim")
KEY_HEADS = ("num_key_value_heads", "num_kv_heads")


def shrink(fields: Json, scale: Scale) -> Json:
    """The fields of a small model of the same architecture."""
    tokens = {
        token
        for part in parts(fields)
        for name, value in part.items()
        if TOKEN.search(name)
        for token in (value if isinstance(value, list) else [value])
        if type(token) is int and token >= VOCABULARY // 2
    }
    # Special tokens move to the end of the vocabulary, and stay distinct and in order.
    moved = {token: VOCABULARY - len(tokens) + rank for rank, token in enumerate(sorted(tokens))}
    return _part(fields, scale, moved, LAYERS)


def _part(fields: Json, scale: Scale, moved: dict[int, int], layers: int) -> Json:
    shallow, layers = fewer_layers(fields, layers)

    def smaller(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _part(value, scale, moved, layers)
        if isinstance(value, list):
            return [smaller(name, each) for each in value]
        if type(value) is not int or value <= 1:
            return value
        if TOKEN.search(name):
            return moved.get(value, value)
        rule = _rule(name, scale)
        if rule is None or (name in fields and fields[name] != shallow[name] and type(fields[name]) is int):
            return value
        return min(value, rule) if rule > 0 else max(value // -rule, 1) if value >= 16 or rule > -8 else value

    small = {name: smaller(name, value) for name, value in shallow.items()}
    _keep_relations(fields, small)
    _shrink_image(fields, small, scale)
    return small | {
        name: small[name] | value if isinstance(value, dict) and isinstance(small.get(name), dict) else value
        for name, value in (SMALL.get(fields.get("model_type", ""), {}) if scale == SCALES[0] else {}).items()
    }


@cache
def _rule(name: str, scale: Scale) -> int | None:
    rules = {KEPT: None, **CAPS, HEAD_WIDTH: scale.head_width, HEADS: scale.heads, WIDTH: scale.width}
    return next((rule for pattern, rule in rules.items() if re.search(pattern, name)), None)


def _keep_relations(fields: Json, small: Json) -> None:
    def less(name: str, other: str) -> bool:
        return type(fields.get(name)) is type(fields.get(other)) is int and fields[name] < fields[other]

    for names, whole in ((NARROW, "hidden_size"), (KEY_HEADS, "num_attention_heads")):
        for name in names:
            if less(name, whole) and small[name] == small[whole]:
                small[name] = max(small[whole] // 2, 1)
    if small.get("num_kv_shared_layers"):
        # A layer that shares needs an earlier one of its kind, and the last layer attends to everything.
        kinds = sorted(set(small["layer_types"]), reverse=True)
        _repeat_layers(small, kinds)
    rope = small.get("rope_parameters")
    if isinstance(rope, dict) and small.get("num_attention_heads") and small.get("hidden_size"):
        width = small.get("head_dim") or small["hidden_size"] // small["num_attention_heads"]
        pairs = int(width * rope.get("partial_rotary_factor", 1)) // 2
        for holder in (rope, small):
            if sections := holder.get("mrope_section"):
                share = pairs // len(sections)
                holder["mrope_section"] = [share] * (len(sections) - 1) + [
                    pairs - share * (len(sections) - 1)
                ]
        for name in ("short_factor", "long_factor"):
            if name in rope:
                rope[name] = rope[name][:pairs]


def _repeat_layers(small: Json, kinds: list[str]) -> None:
    depth = small["num_hidden_layers"]
    order = [small["layer_types"].index(kind) for kind in kinds] * 2
    for name, value in small.items():
        if isinstance(value, list) and len(value) == depth and not TOKEN.search(name):
            small[name] = [value[layer] for layer in order]
    if old := small.get("per_layer_config"):
        small["per_layer_config"] = {str(i): old[str(at)] for i, at in enumerate(order) if str(at) in old}
    small |= {"num_hidden_layers": len(order), "num_kv_shared_layers": len(kinds)}


def _shrink_image(fields: Json, small: Json, scale: Scale) -> None:
    """Four patches a side, or what a network that halves its image five times needs."""
    patch, side = fields.get("patch_size"), 64
    if type(patch) is int and patch > 4 and "patch_stride" not in fields and "depths" not in fields:
        small["patch_size"] = min(patch, scale.patch)
        side = 4 * small["patch_size"]
    for name in ("image_size", "img_size", "crop_size", "pretrain_image_size"):
        if type(value := fields.get(name)) is int:
            small[name] = min(value, side)
        elif isinstance(value, list):
            small[name] = [min(each, side) for each in value]
