"""The options of an `offload` step, and the arguments of `apply_group_offloading` that they come to."""

import inspect
from typing import Any

import torch
from diffusers.hooks import apply_group_offloading, group_offloading
from torch import nn

from offcheck import Layout, Tier
from offcheck.adapters.trees import takes

# The smallest group in which the order of its blocks matters.
_BLOCKS_PER_GROUP = 2
_LISTS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList)
_PASSED_ON = ("non_blocking", "offload_device", "low_cpu_mem_usage")

VALUES: dict[str, list[Any]] = {
    "use_stream": [True],
    "record_stream": [True],
    "low_cpu_mem_usage": [True],
    "non_blocking": [True],
    "num_blocks_per_group": [1, 3],
}
if "str" in str(inspect.signature(apply_group_offloading).parameters["onload_device"].annotation):
    VALUES |= {"onload_device": ["string", "no-index"], "offload_device": ["cpu"]}
if hasattr(group_offloading, "GroupOffloadingType"):
    VALUES["offload_type"] = ["enum"]
if takes(apply_group_offloading, "block_modules"):
    # No module is called with a `cache`, so every input must still be moved.
    VALUES |= {"block_modules": ["first", "all", "lists"], "exclude_kwargs": ["cache"]}


def arguments_for(
    part: nn.Module, to: Tier, device: torch.device, layout: Layout, chosen: dict[str, Any]
) -> dict[str, Any]:
    """An option is left out where it has no meaning, or where the library is right to refuse it."""
    arguments: dict[str, Any] = {name: chosen[name] for name in _PASSED_ON if name in chosen}
    arguments["onload_device"] = _spelt(device, chosen.get("onload_device"))
    if to == "disk":
        arguments["offload_to_disk_path"] = str(layout.folder)
    if "use_stream" in chosen and device.type != "cpu":
        arguments |= {name: chosen[name] for name in ("use_stream", "record_stream") if name in chosen}
    if "exclude_kwargs" in chosen:
        arguments["exclude_kwargs"] = [chosen["exclude_kwargs"]]
    if any(type(each).__name__ in layout.preload for each in part.modules()):
        arguments["num_blocks_per_group"] = chosen.get("num_blocks_per_group", _BLOCKS_PER_GROUP)
        if "block_modules" in chosen:
            arguments["block_modules"] = _block_modules(part, chosen["block_modules"])
    else:
        arguments["offload_type"] = "leaf_level"
    if "offload_type" in chosen:
        level = arguments.get("offload_type", "block_level")
        arguments["offload_type"] = group_offloading.GroupOffloadingType(level)
    return arguments


def _spelt(device: torch.device, spelling: str | None) -> torch.device | str:
    if spelling == "no-index" and not device.index:
        return device.type
    return str(device) if spelling else device


def _block_modules(part: nn.Module, which: str) -> list[str]:
    """A block module is loaded when it is called, which a container never is. Its name counts at every depth.

    A `ModuleList` is the exception: it is to be offloaded by block, as if it had not been named.
    """
    if which == "lists":
        others = {
            name
            for each in part.modules()
            for name, child in each._modules.items()
            if not isinstance(child, nn.ModuleList)
        }
        return [name for name, _ in part.named_children() if name not in others]
    lists = {
        name for each in part.modules() for name, child in each._modules.items() if isinstance(child, _LISTS)
    }
    names = [name for name, _ in part.named_children() if name not in lists]
    return names[:1] if which == "first" else names
