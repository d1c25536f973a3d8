"""Restores the relations between fields that shrinking each by itself breaks."""

from typing import Any

from offcheck.wire import Json

# Where the first is less than the second the model has more to it: a projection, or heads that share keys.
LESS = (
    *((name, "hidden_size") for name in ("embedding_size", "intra_bottleneck_size", "word_embed_proj_dim")),
    ("entity_emb_size", "hidden_size"),
    *((name, "num_attention_heads") for name in ("num_key_value_heads", "num_kv_heads")),
)
# The heads of a state-space layer, their width, and the factor by which together they exceed the hidden size.
MAMBA = (("mamba_n_heads", "mamba_d_head", "mamba_expand"), ("num_heads", "head_dim", "expand"))
SIDES = ("image_size", "img_size", "crop_size", "pretrain_image_size", "max_image_size")


def keep_relations(fields: Json, small: Json, patch: int) -> None:
    """Corrects `small`, which was made from `fields`."""

    def whole(*names: str) -> bool:
        return all(type(fields.get(name)) is int for name in names)

    for name, other in LESS:
        if whole(name, other) and fields[name] < fields[other] and small[name] == small[other]:
            small[name] = max(small[other] // 2, 1)
    for heads, width, factor in MAMBA:
        if whole(heads, width, factor):
            small[heads] = (small.get("mamba_d_ssm") or small[factor] * small["hidden_size"]) // small[width]
    if whole("qk_nope_head_dim", "qk_rope_head_dim"):
        parts = ("qk_nope_head_dim", "qk_rope_head_dim")
        for name in ("qk_head_dim", "head_dim"):
            if fields.get(name) == sum(fields[part] for part in parts):
                small[name] = sum(small[part] for part in parts)
    # These widths double at every stage.
    if whole("embed_dim") and "depths" in fields:
        small["embed_dim"] = min(small["embed_dim"], 8)
    if whole("encoder_hidden_size") and "downsampling_ratios" in fields:
        small["encoder_hidden_size"] = 2
    _split_rotation(small)
    _shrink_image(fields, small, patch)


def _split_rotation(small: Json) -> None:
    """Some settings of rotary embeddings have an entry for, or add up to, the pairs in a head."""
    rope, heads = small.get("rope_parameters"), small.get("num_attention_heads")
    if not (isinstance(rope, dict) and type(heads) is int and small.get("hidden_size")):
        return
    width = small.get("qk_rope_head_dim") or small.get("head_dim") or small["hidden_size"] // heads
    for each in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        pairs = int(width * each.get("partial_rotary_factor", 1)) // 2
        for holder in (each, small):
            if sections := holder.get("mrope_section"):
                shares = [pairs // len(sections)] * (len(sections) - 1)
                holder["mrope_section"] = [*shares, pairs - sum(shares)]
        for name in ("short_factor", "long_factor"):
            if name in each:
                each[name] = each[name][:pairs]


def _shrink_image(fields: Json, small: Json, most: int) -> None:
    """Four patches a side, or what a network that halves its image five times needs."""
    patch, side = fields.get("patch_size"), 64
    if "depths" in fields and type(fields.get("window_size")) is int:
        small["window_size"] = 2  # It must fit in the last stage.
    elif type(patch) is int and patch > 4 and not {"patch_stride", "depths"} & fields.keys():
        small["patch_size"] = min(patch, most)
        side = 4 * small["patch_size"]
    for name in SIDES:
        if value := fields.get(name):
            small[name] = _capped(value, side)
    if fields.get("image_grid_pinpoints") and (tile := (small.get("vision_config") or {}).get("image_size")):
        small["image_grid_pinpoints"] = [[tile, tile]]


def _capped(value: Any, most: int) -> Any:
    if isinstance(value, list):
        return [_capped(each, most) for each in value]
    return min(value, most) if type(value) is int else value
