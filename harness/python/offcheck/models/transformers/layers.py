"""Fewer layers, with one of each kind kept, and the fields that name layers renumbered."""

import re
from typing import Any

from offcheck.wire import Json

DEPTH = re.compile(
    r"(^|_)(num|n)_(\w+_)?(layers?|blocks)$|coder_layers$|^(\w_)?layers$|^(resampler_)?depth$"
    r"|_per_(stack|block)$|(predictor|postnet)_layers$"
)
NOT_DEPTH = re.compile(r"feat_extract|shared_layers|dense_layers|full_attention_layers")
MAIN_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth", "encoder_layers")
# Lists of the layers that are of some kind.
MEMBERS = re.compile(
    r"^(cross_attention|mlp_only|moe|rope_scaling)_layers$|^full_?att\w+_(idxs|indexes)$|^global_attn_indexes$"
    r"|^(hybrid|local|ple)_layer_ids$|^(window|residual)_block_ind|^attn_layer_indices$"
)
# Lists of the layers whose outputs are read. What reads them counts on their number.
TAPS = re.compile(
    r"out_indices$|^deepstack_visual_indexes$|^(extract|index|spatial_target)_layers$|^target_layer_ids$"
    r"|^intermediate_\w+_(indices|ids)$|^vision_feature_layer$"
)
# Lists with one entry for each stage or convolution, of which there may be as many as layers by chance.
NOT_PER_LAYER = re.compile(r"^conv_|^tdnn_|^stage_names$|_ratios$|token_ids?$|^depths$|^hidden_sizes$")


def fewer_layers(fields: Json, least: int) -> tuple[Json, int]:
    """The fields of one configuration, and how many layers its parts must keep for what it reads of them."""
    fields = dict(fields)
    staged = any(
        isinstance(fields.get(name), list) for name in ("depths", "hidden_sizes", "stage_in_channels")
    )
    for name, value in fields.items():
        if TAPS.search(name) and _indices(value) and max(value) > least and not staged:
            first = int(name == "out_indices")  # A backbone's stem is its stage 0.
            fields[name] = [each if each < 0 else first + sorted(value).index(each) for each in value]
            least = max(least, len(value))
    depths = {
        name: value
        for name, value in fields.items()
        if DEPTH.search(name) and not NOT_DEPTH.search(name) and type(value) is int and value > least
    }
    main = next((depths[name] for name in MAIN_DEPTHS if name in depths), None)
    if main is None and isinstance(
        kinds := fields.get("layers_block_type") or fields.get("layer_types"), list
    ):
        main = len(kinds)
    for depth in {*depths.values(), main or 0} - {0}:
        kept = _keep(fields, depth, least, depth == main)
        fields |= {name: kept for name, value in depths.items() if value == depth}
    return fields, least


def _indices(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(each) is int for each in value)


def _keep(fields: Json, depth: int, least: int, main: bool) -> int:
    """Cuts down the lists that describe a stack of this depth. Returns its new depth."""
    members = {k: v for k, v in fields.items() if main and MEMBERS.search(k) and _indices(v)}
    lists = {
        name: value
        for name, value in fields.items()
        if isinstance(value, list)
        and len(value) == depth
        and not (name in members or NOT_PER_LAYER.search(name) or TAPS.search(name))
    }
    overrides = {int(k): v for k, v in (main and fields.get("per_layer_config") or {}).items()}
    columns = [each for each in lists.values() if len(set(map(str, each))) <= 4]
    columns += [[layer in each for layer in range(depth)] for each in members.values()]
    kept = {[*map(str, column)].index(kind) for column in columns for kind in map(str, column)}
    spare = [layer for layer in range(depth) if layer not in kept]
    order = sorted([*kept, *spare[: max(least - len(kept), 0)]])
    fields |= {name: [value[layer] for layer in order] for name, value in lists.items()}
    fields |= {
        name: [new for new, old in enumerate(order) if old in value] for name, value in members.items()
    }
    if overrides:
        fields["per_layer_config"] = {
            str(i): overrides[old] for i, old in enumerate(order) if old in overrides
        }
    return len(order)
