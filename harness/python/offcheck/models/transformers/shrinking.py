"""Smaller values for the fields of a configuration, chosen by their names."""

import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from offcheck.models.transformers.fields import merged, parts
from offcheck.models.transformers.layers import fewer_layers
from offcheck.models.transformers.relations import keep_relations
from offcheck.models.transformers.small import SMALL, TIMM
from offcheck.wire import Json

LAYERS, VOCABULARY = 3, 128


@dataclass(frozen=True)
class Scale:
    """A positive number is a cap, which keeps equal widths equal. A negative one divides, keeping ratios."""

    width: int
    heads: int
    head_width: int
    patch: int


SCALES = (Scale(32, 2, 16, 4), Scale(-16, -4, -4, 16), Scale(128, 2, 64, 16), Scale(-8, -1, -8, 16))
# By the name of a field. The first that matches counts.
CAPS = {
    # These say how wide the data is, count stages, or are not sizes at all.
    r"^num_channels$|projection_input_dim|^(image|pos_emb|temperature)_width$|patch_dim$": None,
    r"(encoder|global_attention)_blocks$|^num_output_groups$": None,
    r"tokenizer_chunk_size|^model_in_dim$": None,
    # Periods shrink with the depth, or what happens every nth layer would never happen.
    r"(_every|_interval|_period|_freq|sparse_step|layer_step|window_pattern)$": 2,
    r"layer_group_size|res_block$": 2,
    r"layer_offset$|first_k_dense|dense_layers$|full_attention_layers$|^(n|topk)_group$|num_expert_group": 1,
    r"experts_per_tok|moe_top_?k|moe_k$|^top_k|max_window_layers|layer_end_index|^group_detr$": 2,
    r"(num|n)_(\w+_)?experts$|zero_expert_num|^num_(codebooks|quantizers)$|^n_codebooks$": 4,
    r"^depths?$|_blocks$|^block_sizes$|blocks_per_stage|block_repeats|numb_of_layers|_groups$": 2,
    r"^num_filters$|layer_index_end": 2,
    r"layer_index_start": 1,
    # Narrower than the hidden size, or there would be no projection between the two.
    r"^conv_dim$": 16,
    r"vocab_size(_per_layer_input|_base)?$|_vocab$|^num_(embeddings|hash_buckets)$": VOCABULARY,
    r"^num_(\w+_)?(labels|classes)$|^num_(query_tokens|(\w+_)?latents)$|_latents$|^latent_query_num$": 4,
    r"^num_frames$|frames_per_clip|^(sliding_window|attention_window)(_size)?$|^mm_tokens_per_image$": 4,
    r"^num_(queries|denoising|detection_tokens)$|num_proposals$|chunk_size$|^num_conv_pos_embeddings$": 8,
    r"^codebook_size$|codevectors_per_group|state_size$|_d_state$|^position_buckets$": 16,
    r"max_(\w+_)?position_embeddings$|^n_(positions|ctx)$|max_(target|text|speech)_positions|seq_len$": 128,
    r"^max_num_patches$|^position_embedding_size$": 128,
    r"max_source_positions": 16,
}
HEAD_WIDTH = r"head_?dim|d_head|dim_head|^d_kv$|head_size|kv_channels|^rotary_dim$"
HEADS = r"heads?(_per_layer|_per_stage)?$"
WIDTH = (
    r"(hidden|intermediate|embed|embedding|emb|ffn|proj|projection|feed_forward|bottleneck)_sizes?|_dims?$"
    r"|^dim$|^d_(model|ff|inner|embed|latents)$|n_embd|n_inner|^dff$|_rank$|_width$|_channels?$|d_ssm"
    r"|^dim_(ff|feed)|_units$|_dimension$|_dim_per_stage|channel_list|(fpn|mask)_feature_size|output_size$"
    r"|_lowrank$"
)
TOKEN = re.compile(
    r"token_(ids?|index)$|^(pad|mask|unk|bos|eos)_index|_(start|end|(sub)?patch|newline|[be]os|loc|res|mask)_id$"
)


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
            return value if name == "vocabulary_map" else _part(value, scale, moved, layers)
        if isinstance(value, list):
            return [smaller(name, each) for each in value]
        if type(value) is not int or value <= 1:
            return value
        if TOKEN.search(name):
            return moved.get(value, value)
        rule = _rule(name, scale)
        is_depth = type(fields[name]) is int and fields[name] != value
        if rule is None or is_depth or (rule <= -8 and value < 16):
            return value
        return min(value, rule) if rule > 0 else max(value // -rule, 1)

    small = {name: smaller(name, value) for name, value in shallow.items()}
    keep_relations(fields, small, scale.patch)
    if scale != SCALES[0]:
        return small
    small = merged(small, TIMM.get(str(fields.get("architecture")), {}))
    return merged(small, SMALL.get(fields.get("model_type", ""), {}))


@cache
def _rule(name: str, scale: Scale) -> int | None:
    rules = CAPS | {HEAD_WIDTH: scale.head_width, HEADS: scale.heads, WIDTH: scale.width}
    return next((rule for pattern, rule in rules.items() if re.search(pattern, name)), None)
