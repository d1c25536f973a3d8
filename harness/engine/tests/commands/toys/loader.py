"""A library that offloads only as it loads, with a model of its own. `BUG` names what it gets wrong."""

import os

import torch
from offcheck import Adapter, Stored, Way, promised
from torch import nn

BUG = None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.last(self.first(x))

    def save_pretrained(self, folder):
        os.makedirs(folder, exist_ok=True)
        torch.save(self.state_dict(), f"{folder}/weights.pt")

    @classmethod
    def from_pretrained(cls, folder, dtype, device_map=None):
        model = cls().to(dtype)
        model.load_state_dict(torch.load(f"{folder}/weights.pt"))
        for name, layer in model.named_children():
            if device_map and device_map.get(name, device_map.get("")) == "disk":
                offload(layer)
        if BUG != "forgets":
            model.device_map = device_map
        return model


def offload(layer):
    layer.kept = dict(layer._parameters)
    if BUG == "zeroes":
        layer.kept["bias"].data.zero_()
    placeholders = {name: nn.Parameter(value.to("meta")) for name, value in layer.kept.items()}
    layer.register_forward_pre_hook(lambda *_: layer._parameters.update(layer.kept))
    layer.register_forward_hook(lambda *_: layer._parameters.update(placeholders))
    layer._parameters.update(placeholders)


def net():
    return Net(), {"x": torch.ones(2, 4)}


def load(cls, checkpoint, dtype, device_map):
    model = cls.from_pretrained(checkpoint, dtype, device_map)
    promised(hasattr(model, "device_map"), "from_pretrained", "record the map")
    return model


class Loader(Adapter):
    claims = ("same-output", "accepts-valid", "stays-meta.parameters")
    ways = (Way("map", load),)

    def stored(self, model, tensor):
        path, _, name = tensor.rpartition(".")
        kept = vars(model.get_submodule(path)).get("kept")
        return kept and Stored("disk", lambda: kept[name])
