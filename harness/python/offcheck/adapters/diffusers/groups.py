"""The groups that diffusers makes of a model's tensors. Nothing here changes the model."""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from offcheck.adapters.trees import all_tensors
from offcheck.networks.modules import program_of

HOOK_NAME = "group_offloading"


def hook_of(module: nn.Module, name: str) -> Any:
    registry = vars(module).get("_diffusers_hook")
    return registry and registry.get_hook(name)


def group_of(module: nn.Module) -> Any:
    hook = hook_of(module, HOOK_NAME)
    return hook and hook.group


def tensors_of(group: Any) -> Iterator[Tensor]:
    if group.offload_to_disk_path:
        yield from group.tensor_to_key
        return
    yield from (*group.parameters, *group.buffers, *all_tensors(*group.modules))


def read_from_disk(group: Any, slot: Tensor) -> Tensor:
    with safe_open(group.safetensors_file_path, framework="pt") as file:
        value: Tensor = file.get_tensor(group.tensor_to_key[slot])
    return value


def calls_a_group_out_of_turn(module: nn.Module, size: int, block_modules: Collection[str]) -> bool:
    """Whether the blocks of some group are called otherwise than all in turn, any number of times."""
    calls = program_of(module).calls or []
    for name, child in module.named_children():
        if name in block_modules and calls_a_group_out_of_turn(child, size, block_modules):
            return True
        called = [call.split(".")[1] for call in calls if call.startswith(f"{name}.")]
        names = list(child._modules) if isinstance(child, nn.ModuleList) else []
        for start in range(0, len(names), size):
            group = names[start : start + size]
            turns = [each for each in called if each in group]
            if turns != group * (len(turns) // len(group)):
                return True
    return False


def devices_of(model: nn.Module) -> set[torch.device]:
    """Where its groups run, and where the tensors of no group are."""
    groups = [*filter(None, map(group_of, model.modules()))]
    grouped = {id(tensor) for group in groups for tensor in tensors_of(group)}
    others = (each for each in all_tensors(model) if id(each) not in grouped)
    return {torch.empty(0, device=group.onload_device).device for group in groups} | {
        it.device for it in others
    }
