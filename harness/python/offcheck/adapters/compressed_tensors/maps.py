"""Between offcheck's device maps and those of compressed-tensors, which name every module."""

from copy import deepcopy
from typing import Any

import torch
from compressed_tensors import offload as ct
from torch import nn

from offcheck import Declined, DeviceMap, Target
from offcheck.adapters.trees import own_tensors, target_of


def per_module(model: nn.Module, device_map: DeviceMap, main: torch.device) -> dict[str, tuple[Any, Any]]:
    """Where each module runs and rests. In the library's maps, children do not inherit."""
    pairs: dict[str, tuple[Any, Any]] = {}
    for name, _ in model.named_modules():
        target = target_of(device_map, name)
        if isinstance(target, int):
            pairs[name] = (torch.device("cuda", target), torch.device("cuda", target))
        else:
            pairs[name] = (main, {None: main, "cpu": torch.device("cpu"), "disk": "disk"}[target])
    return pairs


def resting_places(model: nn.Module) -> dict[str, Any]:
    """The library's map, for the modules with tensors: for the others it gives a default."""
    pairs = ct.get_device_map(model)
    with ct.disable_onloading():
        return {name: rests for name, (_, rests) in pairs.items() if own_tensors(model.get_submodule(name))}


def planned(model: nn.Module, budgets: dict[Target, int], no_split: list[str]) -> dict[str, Any]:
    """`dispatch_model` plans and places in one call, so it is given a copy."""
    memory = {torch.device("cuda", key): size for key, size in budgets.items() if isinstance(key, int)}
    # Without budgets it takes the accelerators that it finds, and the host only if there are none.
    if budgets and not memory and torch.cuda.is_available():
        memory = {torch.device("cpu"): budgets["cpu"]}
    copy = deepcopy(model)
    try:
        ct.dispatch_model(copy, memory or None, extra_memory=0, no_split_modules=no_split)
    except ValueError as error:
        # It never plans for the disk, and says so if a module fits no device or there is nothing to place.
        if str(error).startswith(("Cannot fit", "Model does not have any modules")):
            raise Declined("the planner finds no room for a module, or no module to place") from None
        raise
    return resting_places(copy)
