"""The calls by which compressed-tensors places a model, and takes it back."""

from typing import Any

import torch
from compressed_tensors import offload as ct
from compressed_tensors.offload import module as ct_module
from torch import nn

from offcheck.adapters.compressed_tensors.maps import Pairs
from offcheck.adapters.compressed_tensors.stores import is_cached, uncompiled
from offcheck.adapters.trees import all_tensors, own_tensors, takes

# The options that only some releases have.
PROGRESS = {"show_progress": [False]} if takes(ct.dispatch_with_map, "show_progress") else {}
SETTERS = [name for name in ("set_onload_device", "offload_model") if hasattr(ct, name)]
STAGING = {"stage": ["pageable", "pinned"]} if hasattr(ct_module, "stage_module_offload") else {}

# The release that renamed this parameter also let a module without tensors follow its children.
_PARENTS_FOLLOW = "set_onload_device" in SETTERS and takes(ct.set_onload_device, "module")
_PLENTY = 2**40


def make_plain(model: nn.Module) -> None:
    """A map with one device leaves caches too, which the library asks to have removed before the next."""
    if any(map(is_cached, uncompiled(model).modules())):
        ct.remove_dispatch(model, onload_tensors=True)


def place(model: nn.Module, pairs: Pairs, via: str | None, folder: str | None, **options: Any) -> None:
    """Places a plain model with the function `via`, or with `dispatch_with_map` if that cannot do it."""
    runs, rests = pairs[""]
    if via == "offload_module":
        modules = dict(model.named_modules())
        for name in filter(modules.__contains__, pairs):
            _offload(modules[name], *pairs[name], folder)
    elif via in SETTERS:
        _offload_then_set(model, runs, rests, via, folder)
    elif via == "dispatch_model" and {*pairs.values()} == {(runs, runs)} and _has_bytes(model):
        ct.dispatch_model(model, {torch.device(runs): _PLENTY})
    else:
        ct.dispatch_with_map(model, pairs, folder, **options)


def without_folder(model: nn.Module, pairs: Pairs, via: str | None, **options: Any) -> bool:
    """Whether the model was placed with no folder given. If not, the library has asked for one at once."""
    # With the disk first, a refusal comes before any module has moved.
    disk_first = {name: pairs[name] for name in sorted(pairs, key=lambda name: pairs[name][1] != "disk")}
    try:
        place(model, disk_first, via, None, **options)
    except ValueError as error:
        if "Must provide an `offload_dir`" in str(error):
            return False
        raise
    return True


def _offload(module: nn.Module, runs: Any, rests: Any, folder: str | None) -> None:
    ct.offload_module(module, runs, rests, **({"offload_dir": folder} if rests == "disk" and folder else {}))


def _offload_then_set(model: nn.Module, runs: Any, rests: Any, setter: str, folder: str | None) -> None:
    """Only the modules that the setter's rules would put elsewhere are offloaded first, to run on the CPU."""
    for module in model.modules():
        # It passes over placeholders, so ranks would no longer offload the same modules.
        is_shared = torch.distributed.is_initialized() and own_tensors(module)
        if is_shared or _left_to_setter(module) not in (str(rests), "as its children"):
            _offload(module, torch.device("cpu"), rests, folder)
    if setter == "offload_model":
        ct.offload_model(model, runs)
    else:
        ct.set_onload_device(model, runs)


def _left_to_setter(module: nn.Module) -> str:
    """Where `set_onload_device` says that a plain module will rest."""
    if tensors := own_tensors(module):
        return " or ".join({str(tensor.device) for tensor in tensors.values()})
    return "as its children" if _PARENTS_FOLLOW and list(module.children()) else "cpu"


def _has_bytes(model: nn.Module) -> bool:
    return any(tensor.numel() for tensor in all_tensors(model))


def stage(model: nn.Module, pin_memory: bool) -> None:
    """Reads every offloaded value into host memory, from where removal then takes it."""
    for module in model.modules():
        ct_module.stage_module_offload(module, pin_memory=pin_memory)
