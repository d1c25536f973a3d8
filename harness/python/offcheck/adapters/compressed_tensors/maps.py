"""Between offcheck's device maps and those of compressed-tensors, which name every module."""

from copy import deepcopy
from typing import Any

import torch
from compressed_tensors import offload as ct
from torch import nn

from offcheck import Declined, DeviceMap, Target
from offcheck.adapters.compressed_tensors import habits
from offcheck.adapters.trees import own_tensors, shared_modules, target_of, ties

Pairs = dict[str, tuple[Any, Any]]
"""For each module, where it runs and where it rests."""
_DEFAULT_RESERVE = 10**9
"""The bytes that `dispatch_model` keeps free on each device for a small model, unless it is told."""


def per_module(model: nn.Module, device_map: DeviceMap, main: torch.device) -> Pairs:
    """In the library's maps, children do not inherit. A key that names an empty slot is passed on."""
    pairs: Pairs = {}
    modules = [name for name, _ in model.named_modules()]
    for name in modules + [name for name in _empty_slots(model) if name in device_map]:
        target = target_of(device_map, name)
        if target is None:
            target = _accelerator_around(name, device_map)
        if isinstance(target, int):
            pairs[name] = (torch.device("cuda", target), torch.device("cuda", target))
        else:
            pairs[name] = (main, {None: main, "cpu": torch.device("cpu"), "disk": "disk"}[target])
    return pairs


def _accelerator_around(name: str, device_map: DeviceMap) -> int | None:
    """For a module that the map leaves out: the one accelerator of the block that it is in, if any.

    A module's inputs go to its device, so `dispatch_model` places those without tensors with their block.
    """
    while name:
        if below := {target for key, target in device_map.items() if key.startswith(f"{name}.")}:
            only = below.pop()
            return only if isinstance(only, int) and not below else None
        name = name.rpartition(".")[0]
    return None


def _empty_slots(model: nn.Module) -> list[str]:
    return [
        f"{path}.{name}" if path else name
        for path, module in model.named_modules()
        for name, child in module._modules.items()
        if child is None
    ]


def with_empty_slots(model: nn.Module, pairs: Pairs) -> Pairs:
    """The map as one made from a fuller tree has it: it also names each child that is `None` here."""
    return pairs | {name: pairs.get(name, pairs[name.rpartition(".")[0]]) for name in _empty_slots(model)}


def spelt(pairs: Pairs, devices: str | None) -> Pairs:
    """The same map with its devices as `"strings"`, or with `"no-index"` for the current accelerator."""

    def spell(device: Any) -> Any:
        if devices == "no-index" and device == torch.device("cuda", 0):
            return torch.device("cuda")
        return str(device) if devices == "strings" else device

    return {name: (spell(runs), spell(rests)) for name, (runs, rests) in pairs.items()}


def resting_places(model: nn.Module, **options: Any) -> dict[str, Any]:
    """The library's map, for the modules with tensors: for the others it gives a default."""
    pairs = ct.get_device_map(model, **options)
    with ct.disable_onloading():
        return {name: rests for name, (_, rests) in pairs.items() if own_tensors(model.get_submodule(name))}


def _default_reserve(model: Any) -> int:
    """A model of transformers also gets room for the activations of 2,048 tokens."""
    width = getattr(model.config, "intermediate_size", 256) if hasattr(model, "config_class") else 0
    return _DEFAULT_RESERVE + (width and 2048 * width * model.dtype.itemsize)


def planned(
    model: nn.Module, budgets: dict[Target, int], no_split: list[str], reserve: Any, declared: bool
) -> dict[str, Any]:
    """`dispatch_model` plans and places in one call, so it is given a copy.

    Each device gets `reserve` on top of its budget, to keep free. If `declared`, the model has `no_split`.
    """
    memory = {torch.device("cuda", key): size for key, size in budgets.items() if isinstance(key, int)}
    # Without budgets it takes the accelerators that it finds, and the host only if there are none.
    if budgets and not memory and torch.cuda.is_available():
        memory = {torch.device("cpu"): budgets["cpu"]}
    extra = _default_reserve(model) if reserve == "default" else reserve
    memory = {device: size + extra for device, size in memory.items()}
    # The planner counts a tie once, and places each of its names.
    is_checked = habits.CHECKED and memory and not (ties(model) or shared_modules(model))
    copy: Any = deepcopy(model)
    if declared:
        copy._no_split_modules = no_split
    try:
        ct.dispatch_model(
            copy,
            memory or None,
            extra_memory=None if reserve == "default" else reserve,
            no_split_modules=None if declared else no_split,
        )
    except ValueError as error:
        # It never plans for the disk, and says so if a module fits no device or there is nothing to place.
        if str(error).startswith(("Cannot fit", "Model does not have any modules")):
            if is_checked:
                habits.after_refusal(model, min(memory.values()) - extra, no_split)
            raise Declined("the planner finds no room for a module, or no module to place") from None
        raise
    if is_checked:
        habits.after_planning(copy, memory, extra)
    return resting_places(copy)
