"""Small settings for a model, from the names of its settings.

Every width becomes the same, so that the sizes that must agree, in a model or across a pipeline, still do.
"""

import inspect
import json
import re
from typing import Any

from offcheck.wire import Json

HEADS = 2
HEAD = 16
WIDTH = HEADS * HEAD
DEPTH = 3
"""With two blocks to a group, the least at which groups differ."""
SIDE = 8
"""Of a latent image."""

_HEADS = r"(^|_)(n_(kv_)?|num_\w*|dit_)heads$"
_HEAD = r"head_dim$|dim_heads?$|^d_kv$"
_STACK = (
    r"^(\w+_)?(n|num)_?(\w+_)?layers$|(^|_)depth$|^num_(visual|text|audio)_blocks$"
    r"|^(mmdit|approximator)_layers$|^n_controlnet_blocks$"
)
_INSIDE_A_BLOCK = (
    r"layers_per_(\w+_)?block$|^num_(res|enc|dec|encoder|decoder|pre|mid|post)_blocks$|per_stage$"
)
_WIDTH = (
    r"(^|_)dim(_|\d|$)|(hidden|intermediate)_size$|^d_(model|ff)$|^ch$|^multiple_of$|_features$"
    r"|^((caption|model|mid|base|hidden|encoder|decoder|hidden_states|timestep|timestep_guidance)_)?channels$"
)
_WIDTHS = r"block_out_channels$|embedding_out_channels$|^(stage_)?channels$"
_ROTARY_AXES = r"^(rope_)?axes_dims?(_rope)?$|^rope_dim(_list)?$"
_BLOCK_NUMBERS = r"^(dual_attention|vace)_layers$|^injection_layer_ids$"
_AXES = {2: [8, 8], 3: [4, 6, 6], 4: [4, 4, 4, 4]}
_AT_MOST = {
    **dict.fromkeys(("sample_size", "sample_height", "sample_width", "pos_embed_max_size"), SIDE),
    **dict.fromkeys(("max_text_seq_length", "text_len", "text_len_t5", "num_embeddings"), SIDE),
    **dict.fromkeys(("norm_num_groups", "num_experts", "groups"), 4),
    **dict.fromkeys(("rope_max_seq_len", "upsample_initial_channel"), 64),
    "sample_frames": 9,
}


def defaults(cls: type) -> Json:
    """What `cls` takes, as JSON. A setting with no default is null."""
    parameters = inspect.signature(cls).parameters.values()
    named = (each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL))
    found = {each.name: None if each.default is each.empty else each.default for each in named}
    return dict(json.loads(json.dumps(found, default=lambda _: None)))


def differing(settings: Json, usual: Json) -> Json:
    return {name: value for name, value in settings.items() if name in usual and value != usual[name]}


def shrink(settings: Json) -> Json:
    small = {name: _shrink(name, value, settings) for name, value in settings.items()}
    if "block_out_channels" in settings and small.get("sample_size"):
        # Each block halves the image, and a norm needs more than one pixel.
        small["sample_size"] = max(SIDE, 2 ** len(as_list(settings["block_out_channels"])))
    if settings.get("addition_embed_type") == "text_time":
        # Six sizes and offsets, each embedded, and the pooled text.
        small["projection_class_embeddings_input_dim"] = 6 * small["addition_time_embed_dim"] + WIDTH
    elif settings.get("addition_time_embed_dim") and "num_frames" in settings:
        # The frame rate, the motion and the noise.
        small["projection_class_embeddings_input_dim"] = 3 * small["addition_time_embed_dim"]
    return small


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _shrink(name: str, value: Any, settings: Json) -> Any:
    if isinstance(value, dict):
        return shrink(value) if name.endswith("_config") else value
    if isinstance(value, list):
        return _shrink_list(name, value, settings)
    if type(value) is not int or value <= 0:
        return value
    if name in _AT_MOST:
        return min(value, _AT_MOST[name])
    if re.search(_HEADS, name):
        return min(value, HEADS)
    if re.search(_HEAD, name):
        # In a UNet this may well be the number of heads.
        return 4 if "down_block_types" in settings else HEAD
    if re.search(_INSIDE_A_BLOCK, name):
        return 1
    if re.search(_STACK, name):
        return DEPTH if name == "num_layers" else min(value, DEPTH)
    return WIDTH if value > 64 and re.search(_WIDTH, name) else value


def _shrink_list(name: str, values: list[Any], settings: Json) -> list[Any]:
    if not values or any(type(each) is not int for each in values):
        return values
    if re.search(_ROTARY_AXES, name):
        return _AXES.get(len(values), values)
    if re.search(_BLOCK_NUMBERS, name):
        return [each for each in values if each < DEPTH - 1] or [0]
    if name in ("ch_mult", "dim_mult", "channel_multiples"):
        return [min(each, 2) for each in values]
    if re.search(_WIDTHS, name):
        # Where the number of a norm's groups cannot be set, it is 32. A change of width has its own layers.
        narrow = WIDTH // 2 if "norm_num_groups" in settings else WIDTH
        return [min(each, narrow if each == min(values) else 2 * narrow) for each in values]
    return [_shrink(name, each, settings) for each in values]
