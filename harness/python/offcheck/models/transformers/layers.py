"""Fewer layers, with one of each kind kept, and the fields that name layers renumbered."""

import re
from typing import Any

from offcheck.wire import Json

DEPTH = re.compile(
    r"(^|_)(num|n)_(\w+_)?(layers?|blocks)$|coder_layers$|^(\w_)?layers$|^(resampler_)?depth$"
    r"|_per_(stack|block)$|(predictor|postnet)_layers$"
)
NOT_DEPTH = re.compile(r"feat_extract|shared_layers|dense_layers|full_attention_layers|num_encoder_blocks")
MAIN_DEPTHS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth", "encoder_layers")
# Lists of the layers that are of some kind.
MEMBERS = re.compile(
    r"^(cross_attention|mlp_only|moe|rope_scaling|index)_layers$|^full_?att\w+_(idxs|indexes)$"
    r"|^global_attn_indexes$|^(hybrid|local|ple)_layer_ids$|^(window|residual)_block_ind|^attn_layer_indices$"
)
# Lists of the layers whose outputs are read. What reads them counts on their number.
TAPS = re.compile(
    r"out_indices$|^deepstack_\w+_(indexes|layers)$|^(extract|spatial_target)_layers$|^target_layer_ids$"
    r"|^intermediate_\w+_(indices|ids)$|^vision_feature_layer$"
)
# Lists with one entry for each stage or convolution, of which there may be as many as layers by chance.
NOT_PER_LAYER = re.compile(r"^conv_|^tdnn_|^stage_|_ratios$|token_ids?$|^depths$|^hidden_sizes$")
# For each layer, the layer whose keys and values it reads.
SOURCES = "kv_source_layers"


def fewer_layers(fields: Json, least: int) -> tuple[Json, int]:
    """The fields of one configuration, and how many layers its parts must keep for what it reads of them."""
    fields = dict(fields)
    staged = any(
        isinstance(fields.get(each), list) for each in ("depths", "hidden_sizes", "stage_in_channels")
    )
    for name, value in fields.items():
        if TAPS.search(name) and _indices(value) and max(map(abs, value)) > least and not staged:
            first = int(name == "out_indices")  # A backbone's stem is its stage 0.
            order = sorted(value, key=abs)
            fields[name] = [-1 - order.index(at) if at < 0 else first + order.index(at) for at in value]
            least = max(least, len(value))
    depths = {
        name: value
        for name, value in fields.items()
        if DEPTH.search(name) and not NOT_DEPTH.search(name) and type(value) is int and value > least
    }
    main = next((depths[name] for name in MAIN_DEPTHS if name in depths), 0)
    if not main and isinstance(kinds := fields.get("layers_block_type") or fields.get("layer_types"), list):
        main = len(kinds)
    for depth in sorted({*depths.values(), main} - {0}):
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
    sources = lists.get(SOURCES, range(depth))
    # A column of many values, such as rates that grow with the depth, does not tell kinds.
    columns = [each for each in lists.values() if len(set(map(str, each))) <= 4]
    columns += [[layer in each for layer in range(depth)] for each in members.values()]
    columns += [[source == layer for layer, source in enumerate(sources)]]
    kept = {[*map(str, column)].index(kind) for column in columns for kind in set(map(str, column))}
    # Hybrid layers share a block, which takes two of them.
    kept |= {*[i for i, kind in enumerate(lists.get("layers_block_type", ())) if kind == "hybrid"][:2]}
    kept |= {sources[layer] for layer in kept}
    spare = [layer for layer in range(depth) if layer not in kept]
    order = sorted([*kept, *spare[: max(least - len(kept), 0)]])
    if main and fields.get("num_kv_shared_layers") and "layer_types" in lists:
        # The last layers share with an earlier one of their kind.
        order = sorted({lists["layer_types"].index(kind) for kind in lists["layer_types"]}) * 2
        fields["num_kv_shared_layers"] = len(order) // 2
    fields |= {name: [value[old] for old in order] for name, value in lists.items()}
    fields |= {name: [i for i, old in enumerate(order) if old in value] for name, value in members.items()}
    if SOURCES in lists:
        fields[SOURCES] = [order.index(sources[old]) for old in order]
    if main and fields.get("per_layer_config"):
        own = {int(layer): value for layer, value in fields["per_layer_config"].items()}
        fields["per_layer_config"] = {str(i): own[old] for i, old in enumerate(order) if old in own}
    return len(order)
