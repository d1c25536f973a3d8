"""The parts of a real model that a device map may place apart."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from offcheck.models.steps import blocks_of, root_of
from offcheck.wire import Json


def _declared_ties(root: nn.Module) -> dict[int, int]:
    """By their ids, the tensors that a model means to tie to others. A checkpoint can leave them apart."""
    named = dict(root.named_parameters(remove_duplicate=False))
    declared = getattr(root, "get_expanded_tied_weights_keys", None)
    pairs = declared(all_submodels=True).items() if declared else ()
    return {id(named[name]): id(named[other]) for name, other in pairs if name in named and other in named}


def units_of(model: Any) -> list[Json]:
    """Units that share a tensor have one `group`."""
    units: list[Json] = []
    holders: dict[int, Json] = {}
    counted: set[int] = set()
    tied = _declared_ties(root_of(model))
    for path, kind, tensors in _parts("", root_of(model), blocks_of(model)):
        size = sum(each.nbytes for each in tensors if id(each) not in counted)
        counted.update(map(id, tensors))
        unit: Json = {"path": path, "kind": kind, "bytes": size, "group": len(units)}
        if kind == "layer" and len(getattr(root_of(model).get_submodule(path), "parametrizations", ())) > 0:
            unit["lead"] = size - tensors[-1].nbytes
        units.append(unit)
        joined = {holders.setdefault(tied.get(id(each), id(each)), unit)["group"] for each in tensors} | {
            unit["group"]
        }
        for other in units:
            if other["group"] in joined:
                other["group"] = min(joined)
    return units


def _parts(path: str, module: nn.Module, blocks: list[str]) -> Iterator[tuple[str, str, list[Tensor]]]:
    is_block = type(module).__name__ in blocks
    # A parametrized layer is one layer, though its tensors are in a child.
    if path and (is_block or module._modules.keys() <= {"parametrizations"}):
        if tensors := [*module.parameters(), *module.buffers()]:
            yield path, "block" if is_block else "layer", tensors
        return
    prefix = path and f"{path}."
    for name, tensor in {**module._parameters, **module._buffers}.items():
        if tensor is not None:
            yield prefix + name, "tensor", [tensor]
    for name, child in module._modules.items():
        if child is not None:
            yield from _parts(prefix + name, child, blocks)


def names_of(model: Any) -> Json:
    """Whatever a map may name."""
    root = root_of(model)
    first: dict[int, str] = {}
    tied = _declared_ties(root)
    tensors = [*root.named_parameters(remove_duplicate=False), *root.named_buffers(remove_duplicate=False)]
    return {
        "modules": [name for name, _ in root.named_modules(remove_duplicate=False)],
        "tensors": {
            name: first.setdefault(tied.get(id(tensor), id(tensor)), name) for name, tensor in tensors
        },
    }
