"""A user's adapter and its library, which runs on the CPU. With FROZEN_BUG set, it has two bugs."""

import os

from offcheck import Adapter, Stored
from torch import nn


def load(module, *_):
    module._parameters.update(module.kept)


def unload(module, *_):
    for name, value in module.kept.items():
        module._parameters[name] = nn.Parameter(value.detach().to("meta"), value.requires_grad)


class Mine(Adapter):
    name = "frozen"
    version = "1.2.0"
    claims = ("same-output", "accepts-valid")
    rejects = ("child-read",)
    generated_models = True

    def offload(self, model, module, to, device, layout):
        for each in model.get_submodule(module).modules():
            if os.environ.get("FROZEN_BUG") and isinstance(each, nn.ParameterDict):
                raise ValueError("a dict of parameters")
            if isinstance(each, (nn.Linear, nn.Bilinear)):
                own = each.named_parameters(recurse=False, remove_duplicate=False)
                each.tier = to
                each.kept = {name: value for name, value in own if type(value) is nn.Parameter}
                if isinstance(each, nn.Linear) or not os.environ.get("FROZEN_BUG"):
                    each.register_forward_pre_hook(load)
                each.register_forward_hook(unload)
                unload(each)

    def stored(self, model, tensor):
        path, _, name = tensor.rpartition(".")
        own = vars(model.get_submodule(path))
        return Stored(own["tier"], lambda: own["kept"][name]) if name in own.get("kept", {}) else None
