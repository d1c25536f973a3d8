"""The way that most models reach compressed-tensors: offloaded by accelerate, and then converted."""

import accelerate
import torch
from compressed_tensors.offload.convert.to_accelerate import to_accelerate_module
from torch import nn

from offcheck import Declined, Layout, Tier
from offcheck.adapters.compressed_tensors import habits
from offcheck.adapters.compressed_tensors.stores import is_first_rank
from offcheck.adapters.trees import has_tied_buffers, own_tensors, shared_modules, ties

SHARED = "a conversion offloads each name of a shared module, and the library refuses a second time"


def obstacle(module: nn.Module) -> str | None:
    """Why the library does not promise to convert this module, once accelerate has offloaded it."""
    if shared_modules(module):
        return SHARED
    if has_tied_buffers(module):
        return "accelerate splits tied buffers before compressed-tensors sees them"
    if own_tensors(module):
        return "conversion is documented for an AlignDevicesHook, not for one in a chain"
    return None


def offload_through_accelerate(module: nn.Module, to: Tier, device: torch.device, layout: Layout) -> None:
    """Of several ranks, only the first has a model that accelerate has offloaded."""
    if is_first_rank():
        _offload(module, to, device, layout)
    habits.convert_from_accelerate(module)


def _offload(module: nn.Module, to: Tier, device: torch.device, layout: Layout) -> None:
    tied = ties(module)
    try:
        if to == "cpu":
            accelerate.cpu_offload(module, device, offload_buffers=layout.buffers)
        else:
            accelerate.disk_offload(module, str(layout.folder), device, offload_buffers=layout.buffers)
    except Exception as error:
        raise Declined(f"accelerate failed before compressed-tensors was called: {error}") from None
    # A model from `from_pretrained` arrives with one placeholder under all the names of a tie.
    for first, *others in tied:
        for owner, name in others:
            setattr(owner, name, getattr(*first))


def convert_each(modules: list[nn.Module]) -> None:
    """Only a module on disk needs the rest of its model to be converted."""
    for module in modules:
        to_accelerate_module(module)
