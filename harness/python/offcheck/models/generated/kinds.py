"""What generated models are made of, under the names that a case file uses."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from offcheck.contract import Step
from offcheck.importing import BadInput
from offcheck.models.generated import compiling, layers, quantized
from offcheck.models.generated.net import Net, run, seeded
from offcheck.models.inside import ARBITRARY, SET_BY_LIBRARIES
from offcheck.models.recipe import Unbuildable
from offcheck.ways import Kind
from offcheck.wire import Json

SOURCE = "generated"


KINDS = (
    Kind("plain", "layer", layers.plain),
    Kind("wrapper-subclass", "layer", layers.wrapper_subclass),
    Kind("parameter-subclass", "layer", layers.parameter_subclass),
    Kind("torchao-int8", "layer", quantized.torchao_int8),
    Kind("torchao-dynamic", "layer", quantized.torchao_dynamic, "torchao-int8"),
    Kind("torchao-int4", "layer", quantized.torchao_int4, "torchao-int8"),
    Kind("torchao-float8", "layer", quantized.torchao_float8, "torchao-int8"),
    # Its kernels for accelerators are native code, which simulated devices cannot run.
    Kind("bnb-int8", "layer", quantized.bnb_int8, cpu_only=True),
    Kind("bnb-4bit", "layer", quantized.bnb_4bit, "bnb-int8", cpu_only=True),
    Kind("tensor-attribute", "layer", layers.Shifted),
    Kind("extra-tensor", "layer", layers.ExtraTensor),
    Kind("extra-state", "layer", layers.ExtraState, "extra-tensor"),
    Kind("parametrized", "layer", layers.parametrized),
    Kind("weight-norm", "layer", layers.weight_norm, "parametrized"),
    Kind("parameter-list", "layer", layers.Listed),
    Kind("parameter-dict", "layer", layers.Keyed, "parameter-list"),
    Kind("view-slices", "layer", layers.sliced_views),
    Kind("view-row", "layer", layers.row_view, "view-slices"),
    Kind("view-transposed", "layer", layers.transposed_view, "view-row"),
    Kind("tie", "layer", layers.tie),
    Kind("empty-children", "layer", layers.Hollow),
    *(Kind(f"+{name}", "attribute") for name in SET_BY_LIBRARIES),
    Kind(f"+{ARBITRARY}", "attribute", simpler=f"+{SET_BY_LIBRARIES[-1]}"),
    Kind("compile-whole", "compile", compiling.compile_whole),
    Kind("compile-fullgraph", "compile", compiling.compile_fullgraph, "compile-whole"),
    Kind("compile-in-place", "compile", compiling.compile_in_place, "compile-whole"),
    Kind("compile-forward", "compile", compiling.compile_forward, "compile-in-place"),
    Kind("compile-blocks", "compile", compiling.compile_blocks, "compile-whole"),
    Kind("compile-blocks-in-place", "compile", compiling.compile_blocks_in_place, "compile-in-place"),
)

BEFORE_ANY_WAY = (
    Step(run),
    Step(compiling.compile_in_place),
    Step(compiling.compile_forward),
    Step(compiling.compile_blocks_in_place),
)
"""These leave every name as it is, so a map still fits."""


@dataclass(frozen=True)
class Design:
    """A case's `[real.model]`, with functions in place of names."""

    host: Callable[..., Any]
    blocks: int
    layers: dict[str, list[tuple[layers.Layer, list[str]]]]
    """For `block` and `after`: each layer, and the attributes of its parameters."""

    def build(self) -> Any:
        made = {
            place: [layers.marked(layer, *attributes) for layer, attributes in listed]
            for place, listed in self.layers.items()
        }
        return seeded(self.host, blocks=self.blocks, **made)


def design_of(model: Json, kinds: Mapping[str, Kind]) -> Design:
    def find(role: str, name: str) -> Kind:
        if name not in kinds or kinds[name].role != role:
            names = ", ".join(kind.name for kind in kinds.values() if kind.role == role)
            raise (Unbuildable if role == "host" else BadInput)(
                f"`{name}` is no {role} here: use one of {names}"
            )
        return kinds[name]

    def layer(text: str) -> tuple[layers.Layer, list[str]]:
        name, *attributes = text.split() or [""]
        return find("layer", name).function, [find("attribute", each).name[1:] for each in attributes]

    host = find("host", model["host"]).function if model.get("host") else Net
    listed = {place: [*map(layer, model.get(place, ()))] for place in ("block", "after")}
    return Design(host, model.get("blocks", 0), listed)
