"""Questions about a model that the built-in adapters ask before they call their library."""

import inspect
from collections import Counter
from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor, nn
from torch._dynamo.eval_frame import OptimizedModule

from offcheck import Declined, DeviceMap, Target
from offcheck.networks.modules import callees, program_of

COSTS = ("bounded-memory.moved", "bounded-memory.read", "bounded-memory.allocated")
"""No library promises these, so they are advisories."""
PREFETCHING = ("tower", "changed-calls", "late-tensor")
"""The features for a library that copies on side streams."""
AFTER_COMPILING = {
    "compiling an offloaded model is documented, and not offloading a compiled one": "before-compile-*"
}
"""No built-in library promises this of generated models. Each rejects `work-on-compiled` in trees."""


def takes(function: Callable[..., object], parameter: str) -> bool:
    """Whether this release's function has the parameter."""
    return parameter in inspect.signature(function).parameters


def owner(model: nn.Module, path: str) -> tuple[nn.Module, str]:
    """The module that has this tensor or child, and its name there."""
    parent, _, name = path.rpartition(".")
    return model.get_submodule(parent), name


def lineage(model: nn.Module, path: str) -> list[tuple[nn.Module, str]]:
    """Each module above a tensor or child, closest first, with the path from that module."""
    found = [(model, path)]
    while "." in path:
        name, _, path = path.partition(".")
        child = found[-1][0]._modules[name]
        assert child is not None
        found.append((child, path))
    return found[::-1]


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    slots = {**module._buffers, **module._parameters}
    return {name: tensor for name, tensor in slots.items() if tensor is not None}


def all_tensors(*modules: nn.Module) -> list[Tensor]:
    return [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]


def target_of(device_map: DeviceMap, path: str) -> Target | None:
    """The target of the longest key that covers the path."""
    while path and path not in device_map:
        path = path.rpartition(".")[0]
    return device_map.get(path)


def with_main_first(device_map: DeviceMap, main: torch.device) -> DeviceMap:
    """A load has no `main_device`: offloaded modules run on the map's first accelerator."""
    return dict(sorted(device_map.items(), key=lambda entry: entry[1] != main.index))


def shared_modules(model: nn.Module) -> set[nn.Module]:
    """The modules that have several paths."""
    counts = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    return {module for module, count in counts.items() if count > 1}


def calls_have_changed(model: nn.Module) -> bool:
    """Whether some block has called other children than it does now."""

    def differs(block: nn.Module, calls: list[str] | None) -> bool:
        return list(callees(block, calls)) != list(callees(block, program_of(block).calls))

    return any(differs(each, calls) for each in model.modules() for calls in program_of(each).earlier_calls)


def has_tied_buffers(model: nn.Module) -> bool:
    return len(list(model.named_buffers(remove_duplicate=False))) > len(list(model.buffers()))


def has_views(model: nn.Module) -> bool:
    """Whether two distinct tensors start at one address."""
    starts = [each.data_ptr() for each in all_tensors(model) if each.data_ptr()]
    return len(set(starts)) < len(starts)


def ties(model: nn.Module) -> list[list[tuple[nn.Module, str]]]:
    """For each tensor that is registered in several places, those modules and its names there."""
    groups: dict[Tensor, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        for name, tensor in own_tensors(module).items():
            groups[tensor] = [*groups.get(tensor, ()), (module, name)]
    return [group for group in groups.values() if len(group) > 1]


def decline_compiled(model: nn.Module) -> None:
    """A compiled wrapper passes attributes on to what it wraps, so a hook on one lands on both.

    The built-in adapters generate no such step, so this is for stored cases.
    """
    if any(isinstance(module, OptimizedModule) for module in model.modules()):
        raise Declined("the library documents compiling an offloaded model, not working on a compiled one")


def plain_device(model: nn.Module, path: str) -> torch.device:
    """The device of the tensors nearest to a path, which is where a user would put one more."""
    for module, _ in lineage(model, path):
        for tensor in chain(own_tensors(module).values(), module.parameters(), module.buffers()):
            if not tensor.is_meta:
                return tensor.device
    raise Declined("the model has no tensor that shows which device it is on")
