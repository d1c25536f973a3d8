"""What compressed-tensors says or does that no clause describes. docs/reference/libraries lists it."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import compressed_tensors
import torch
from compressed_tensors import offload as ct
from compressed_tensors.offload.cache.disk import DiskCache
from packaging.version import Version
from torch import nn

from offcheck import promised, refuses, usual
from offcheck.adapters.compressed_tensors.stores import is_cached
from offcheck.adapters.trees import all_tensors, own_tensors

CHECKED = Version(compressed_tensors.__version__).release >= (0, 21)
"""They have been read off this release."""
_MARK = "offcheck_mark"


def _slots(module: nn.Module) -> dict[str, torch.Tensor]:
    with ct.disable_onloading():
        return own_tensors(module)


def mark(model: nn.Module) -> None:
    for parameter in model.parameters():
        vars(parameter)[_MARK] = True


def check_marks(model: nn.Module) -> None:
    """Reads each parameter, which loads it."""
    for module in model.modules():
        for name, value in module._parameters.items():
            if value is not None:
                kept = all(
                    isinstance(it, nn.Parameter) and _MARK in vars(it) for it in (value, _slots(module)[name])
                )
                usual(kept, "send_tensors", "keep the class and the attributes of a tensor")


def misuse(model: nn.Module) -> None:
    if is_cached(model):
        refuses(partial(ct.offload_module, model, "cpu", "cpu"), "offload_module", "a second call")
        call = partial(ct.update_offload_parameter, model, "no_such_tensor", torch.empty(0))
        refuses(call, "update_offload_parameter", "a name that the module lacks")


def after_staging(model: nn.Module, pin_memory: bool) -> None:
    for module in filter(is_cached, model.modules()):
        rests, runs = str(ct.get_offloaded_device(module)), str(ct.get_execution_device(module))
        staged = _slots(module).values() if rests in ("cpu", "disk") else ()
        promised(all(it.is_cpu for it in staged), "stage_module_offload", "bring every value to the host")
        if pin_memory and runs != "cpu":
            pinned = all(it.is_pinned() for it in staged if it.numel())
            promised(pinned, "stage_module_offload", "pin the values if it is asked to")


@contextmanager
def removing(model: nn.Module, onload: bool) -> Iterator[None]:
    where = ct.get_execution_device if onload else ct.get_offloaded_device
    cached = filter(is_cached, model.modules()) if CHECKED else ()
    wanted = {
        each: str(where(each)) for each in cached if onload or not vars(each._parameters).get("is_staged")
    }
    yield
    for module, device in wanted.items():
        if device != "disk":
            there = all(it.device.type == torch.device(device).type for it in own_tensors(module).values())
            promised(there, "remove_dispatch", "leave each tensor where `onload_tensors` says")


@contextmanager
def deleting(model: nn.Module, module: nn.Module, name: str) -> Iterator[None]:
    slot = _slots(module).get(name) if isinstance(module._parameters, DiskCache) else None
    file = file_of(slot)
    yield
    # Another name of a tie may still need it.
    needed = (file_of(other) for each in model.modules() for other in _slots(each).values())
    # Another rank may still need it, too.
    if (
        CHECKED
        and file
        and not torch.distributed.is_initialized()
        and os.path.basename(file).startswith("ct_disk_cache")
        and file not in needed
    ):
        gone = not os.path.lexists(file) and slot not in DiskCache.index
        promised(gone, "DiskCache.__delitem__", "delete the file that it made for a tensor, and forget it")


def file_of(slot: torch.Tensor | None) -> str | None:
    file: str | None = DiskCache.index.get(slot, {}).get("safetensors_file")
    return file


def check_kept(model: nn.Module) -> None:
    """Inside `disable_offloading`."""
    for module in filter(is_cached, model.modules()):
        for name in _slots(module):
            same = getattr(module, name) is getattr(module, name)
            promised(same, "disable_offloading", "load a tensor only once")


def convert_to_accelerate(model: nn.Module) -> None:
    wanted = {
        name: str(ct.get_offloaded_device(each)) for name, each in model.named_modules() if is_cached(each)
    }
    returned = ct.to_accelerate(model)
    if CHECKED:
        tiers = {name: returned.get(name, "").partition(":")[0] for name in wanted}
        holds = tiers == {name: device.partition(":")[0] for name, device in wanted.items()}
        promised(holds, "to_accelerate", "return a map that says where each module rests")
        usual(
            vars(model).get("hf_device_map") == returned, "to_accelerate", "record its map in `hf_device_map`"
        )


def convert_from_accelerate(model: nn.Module) -> None:
    hooked = [
        each for each in model.modules() if type(vars(each).get("_hf_hook")).__name__ == "AlignDevicesHook"
    ]
    ct.from_accelerate(model)
    if CHECKED:
        left = "hf_device_map" in vars(model) or any("_hf_hook" in vars(each) for each in hooked)
        usual(not left, "from_accelerate", "leave neither accelerate's hooks nor `hf_device_map`")


def after_planning(placed: nn.Module, memory: dict[torch.device, int], reserve: int) -> None:
    """`memory` includes the reserve of each device."""
    used, largest = Counter[Any](), 0
    for module in filter(is_cached, placed.modules()):
        size = sum(tensor.nbytes for tensor in _slots(module).values())
        rests, runs = ct.get_offloaded_device(module), ct.get_execution_device(module)
        used[rests] += size
        if rests != runs:
            largest = max(largest, size)
            usual(
                used[runs] + size + reserve <= memory[runs],
                "dispatch_model",
                "leave room to load what it offloads",
            )
    fits = all(used[device] + reserve <= room for device, room in memory.items() if device.type != "cpu")
    promised(fits, "dispatch_model", "keep each device within its memory, less `extra_memory`")
    roomy = next(iter(memory.values())) >= sum(used.values()) + reserve
    promised(not (roomy and largest), "dispatch_model", "offload nothing if the model fits")


def after_refusal(model: nn.Module, room: int, no_split: list[str]) -> None:
    """`room` is that of the smallest device. A module with tensors of its own is never split."""
    whole = [each for each in model.modules() if own_tensors(each) or type(each).__name__ in no_split]
    largest = max((sum(it.nbytes for it in all_tensors(each)) for each in whole), default=0)
    promised(not 0 < largest <= room, "dispatch_model", "place a model whose every part fits every device")
