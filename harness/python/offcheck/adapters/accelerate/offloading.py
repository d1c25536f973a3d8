"""Offloading a whole module, by `cpu_offload` and `disk_offload` or by the hooks below them."""

from pathlib import Path
from typing import Any

import torch
from accelerate import big_modeling, hooks
from accelerate.utils import OffloadedWeightsLoader, PrefixedDataset
from torch import Tensor, nn

from offcheck import Tier
from offcheck.adapters.accelerate.choices import Chosen
from offcheck.adapters.accelerate.dispatching import write_store
from offcheck.adapters.accelerate.spelling import chosen_folder
from offcheck.adapters.trees import own_tensors


def offload(
    part: nn.Module, to: Tier, device: torch.device, folder: Path, options: Chosen, chosen: Chosen
) -> None:
    spelt: Any = device
    if chosen.get("device") == "str":
        spelt = str(device)
    elif chosen.get("device") == "int" and device.index is not None:
        spelt = device.index
    folder = chosen_folder(folder, chosen)
    if to == "disk" and ("via" in chosen or "prepared" in chosen):
        write_store(part, list(part.state_dict()), folder, "folder")
    if "via" in chosen:
        if to == "disk":
            store = OffloadedWeightsLoader(save_folder=folder)
        else:
            store = None if "own_store" in chosen else _on_cpu(part)
        return _attach(part, spelt, store, options, chosen["via"])
    # "Will default to the model's first parameter device."
    by_default = "default_device" in chosen and next(part.parameters()).device == device
    where = () if by_default else (spelt,)
    if to == "disk":
        big_modeling.disk_offload(part, folder if "folder" in chosen else str(folder), *where, **options)
    elif "prepared" in chosen:
        big_modeling.cpu_offload(part, *where, state_dict=_on_cpu(part), **options)
    else:
        big_modeling.cpu_offload(part, *where, **options)
    return None


def _on_cpu(part: nn.Module) -> dict[str, Tensor]:
    state = part.state_dict()
    return {name: state[name].cpu() for name in state}


def _attach(part: nn.Module, device: Any, store: Any, options: Chosen, via: str) -> None:
    if via == "by-hand" and "preload_module_classes" not in options:
        for path, module in part.named_modules():
            if own_tensors(module):
                own = None if store is None else PrefixedDataset(store, f"{path}." if path else "")
                hook = hooks.AlignDevicesHook(device, offload=True, weights_map=own, **options)
                hooks.add_hook_to_module(module, hook)
    elif via in ("align-hook", "by-hand"):
        hooks.attach_align_device_hook(part, device, offload=True, weights_map=store, **options)
    else:
        devices = {"": device} if via == "device-per-block" else device
        offloaded = {"": True} if via == "offload-per-block" else True
        hooks.attach_align_device_hook_on_blocks(
            part, devices, offload=offloaded, weights_map=store, **options
        )
