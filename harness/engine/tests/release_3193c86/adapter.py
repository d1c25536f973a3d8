"""A user's adapter and its library. With FROZEN_BUG set, removal zeroes every bias."""

import os

import torch
from offcheck import Adapter, Declined, DeviceMap, Layout, Refusal, Refused, Stored, Target, Tier, UserHook
from offcheck.adapters.trees import lineage, owner
from torch import nn
from torch.utils._pytree import tree_map_only

PUBLIC_NAMES = (DeviceMap, Refusal, Refused, Target, Tier, UserHook, lineage)


def place(module, device):
    for name, value in module.kept.items():
        module._parameters[name] = nn.Parameter(value.detach().to(device), value.requires_grad)


def attach(module, device, moved):
    def before(module, args, kwargs):
        place(module, device)
        return tree_map_only(torch.Tensor, lambda x: x.to(device), (args, kwargs))

    own = module.named_parameters(recurse=False, remove_duplicate=False)
    kept = {name: moved.setdefault(p, nn.Parameter(p.detach().cpu(), p.requires_grad)) for name, p in own}
    handles = [
        module.register_forward_pre_hook(before, with_kwargs=True),
        module.register_forward_hook(lambda module, *_: place(module, "meta")),
    ]
    vars(module).update(kept=kept, handles=handles)
    place(module, "meta")
    for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
        module._buffers[name] = moved.setdefault(buffer, buffer.to(device))


class Mine(Adapter):
    name = "frozen"
    version = "1.2.0"
    claims = ("stays-meta.parameters", "same-output", "same-state", "accepts-valid", "clean-removal.plain")
    advisories = ("clean-removal.ties",)
    rejects = ("disk",)

    def offload(self, model, module, to, device, layout):
        assert isinstance(layout, Layout) and layout.folder.is_dir()
        if layout.buffers or layout.preload:
            raise Declined("neither was accepted")
        moved = {}
        for each in model.get_submodule(module).modules():
            attach(each, device, moved)

    def remove(self, model):
        for module in model.modules():
            kept = vars(module).pop("kept", {})
            if os.environ.get("FROZEN_BUG") and "bias" in kept:
                kept["bias"].data.zero_()
            module._parameters.update(kept)
            for handle in vars(module).pop("handles", []):
                handle.remove()
        model.to("cpu")

    def stored(self, model, tensor):
        module, name = owner(model, tensor)
        kept = vars(module).get("kept", {})
        return Stored("cpu", lambda: kept[name]) if name in kept else None
