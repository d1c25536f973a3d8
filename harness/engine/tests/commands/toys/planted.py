"""A library for real models that stays loaded after a fault. Each value of its option plants a bug."""

import functools

import torch
from offcheck import Adapter, Options, Stored
from torch import nn
from torch.utils._pytree import tree_map_only

KEPT = []


def attach(module, device, bug):
    kept = {name: p.detach().cpu() for name, p in module.named_parameters(recurse=False)}
    if device.type == "cuda":
        kept = {name: value.pin_memory() for name, value in kept.items()}
    forward = module.forward

    def place(values):
        module._parameters.update({name: nn.Parameter(value) for name, value in values.items()})

    def unload():
        place({name: value.to("meta") for name, value in kept.items()})

    def load():
        if bug == "race" and device.type == "cuda":
            with torch.cuda.stream(torch.cuda.Stream(device)):
                return {name: value.to(device, non_blocking=True) for name, value in kept.items()}
        return {
            name: (value.half().float() if bug == "rounds" else value).to(device)
            for name, value in kept.items()
        }

    @functools.wraps(forward)
    def hooked(*args, **kwargs):
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(device), (args, kwargs))
        place(load())
        if bug == "leak":
            KEPT.extend(module._parameters.values())
        output = forward(*args, **kwargs)
        unload()
        return output

    vars(module).update(kept=kept, forward=hooked)
    module._buffers.update({name: b.to(device) for name, b in module.named_buffers(recurse=False)})
    unload()


class Toy(Adapter):
    claims = (
        "accepts-valid",
        "same-output",
        "stays-meta",
        "bounded-memory.leak",
        "no-race",
        "recovers",
    )
    accepts = ("forward-fault", "out-of-memory")
    rejects = ("disk",)
    chosen = Options("offload", bug=["rounds", "leak", "race"])

    def offload(self, model, module, to, device, layout):
        for each in model.modules():
            attach(each, device, self.chosen.get("bug"))

    def stored(self, model, tensor):
        path, _, name = tensor.rpartition(".")
        kept = vars(model.get_submodule(path)).get("kept", {})
        return Stored("cpu", lambda: kept[name]) if name in kept else None

    def reset(self):
        KEPT.clear()
