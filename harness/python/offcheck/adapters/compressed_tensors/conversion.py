"""The way that most models reach compressed-tensors: offloaded by accelerate, and then converted."""

import accelerate
import torch
from compressed_tensors import offload as ct
from torch import nn

from offcheck import Declined, Layout, Tier
from offcheck.adapters.trees import has_tied_buffers, has_tied_parameters, own_tensors


def offload_through_accelerate(module: nn.Module, to: Tier, device: torch.device, layout: Layout) -> None:
    if has_tied_parameters(module) or has_tied_buffers(module):
        raise Declined("accelerate would split the ties before compressed-tensors saw them")
    if own_tensors(module) or any("forward" in vars(each) for each in module.modules()):
        raise Declined("conversion is documented for an AlignDevicesHook, not for one in a chain")
    try:
        if to == "cpu":
            accelerate.cpu_offload(module, device, offload_buffers=layout.buffers)
        else:
            accelerate.disk_offload(module, str(layout.folder), device, offload_buffers=layout.buffers)
    except Exception as error:
        raise Declined(f"accelerate failed before compressed-tensors was called: {error}") from None
    ct.from_accelerate(module)
