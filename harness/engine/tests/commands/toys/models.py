"""Small models with the habits of real ones, and edits of them."""

import os
import random
import time

import numpy
import torch
from torch import nn


class Sound(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.last(self.middle(self.first(x)))


class Peeks(Sound):
    def forward(self, x):
        x = self.first(x)
        return self.last(x + self.middle.bias)


class PeeksToo(Sound):
    def forward(self, x):
        x = self.first(x).relu()
        return self.last(x + self.middle.bias)


class PeeksInBlock(nn.Module):
    _no_split_modules = ("Peeks",)

    def __init__(self):
        super().__init__()
        self.block = Peeks()

    def forward(self, x):
        return self.block(x)


class Counts(Peeks):
    def forward(self, x):
        self.first.bias.data = self.first.bias + 1
        return super().forward(x)


class CountsInBlock(PeeksInBlock):
    _no_split_modules = ("Counts",)

    def __init__(self):
        super().__init__()
        self.block = Counts()


class Opaque(Sound):
    def forward(self, x):
        return torch.distributions.Normal(super().forward(x) + self.middle.bias.is_meta, 1)


class Tied(Sound):
    def __init__(self):
        super().__init__()
        self.last.weight = self.first.weight


class Spare(Sound):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(4, 4)


class Crashes(Sound):
    def forward(self, x):
        os.abort()


class Hangs(Sound):
    def forward(self, x):
        time.sleep(600)


class Grows(Sound):
    def forward(self, x):
        self.ballast = b"x" * (1500 << 20)
        time.sleep(600)


class Wavers(Sound):
    def forward(self, x):
        return super().forward(x) + int.from_bytes(os.urandom(2))


def given(cls):
    return lambda: (cls(), {"x": torch.ones(2, 4)})


crashes, hangs, grows, wavers = map(given, (Crashes, Hangs, Grows, Wavers))


def in_slot(model):
    model.middle.weight.data.mul_(2)


def in_spare(model):
    model.spare.weight.data.mul_(2)


def swap(model):
    assert isinstance(model, Sound)
    model.middle = nn.Tanh()


def nothing(model):
    pass


class SoundBlock(PeeksInBlock):
    _no_split_modules = ("Sound",)

    def __init__(self):
        super().__init__()
        self.block = Sound()


def in_block(model):
    in_slot(model.block)


def halved():
    return Sound().bfloat16()


def is_offloaded(model):
    return model.first.weight.is_meta


def loads_for_good(model):
    for handle in vars(model.last).pop("handles", []):
        handle.remove()
    model.last._parameters.update(vars(model.last).pop("kept", {}))
    model.last.to("cuda")


def adds_a_placeholder(model):
    model.first.scale = nn.Parameter(torch.ones(1, device=model.first.weight.device))


def leaks(model):
    model.kept_outputs = []
    if is_offloaded(model):
        model.first.register_forward_hook(lambda _, __, output: model.kept_outputs.append(output))


def hoards(model):
    if is_offloaded(model):
        assert [value.to("cuda") for layer in model.children() for value in layer.kept.values()]


def draws(model):
    scale = random.random() + numpy.random.rand() + torch.rand(1).item()
    model.register_forward_hook(lambda _, __, output: output * scale)


def wavers_in_edit(model):
    model.register_buffer("noise", torch.tensor([*os.urandom(4)]))


def transposed():
    model = nn.Sequential(nn.Linear(200, 300), nn.Tanh(), nn.Linear(300, 77))
    for layer in model[::2]:
        layer.weight = nn.Parameter(layer.weight.detach().t().contiguous().t())
    return model, {"input": torch.randn(2, 200)}


class PeeksAside(Sound):
    """Only its plain forward calls every layer that it uses."""

    def forward(self, x):
        x = super().forward(x)
        return x + self.middle.bias if self.training else x

    def summarise(self, x):
        return self.first(x) * self.last.bias


class PeeksTwice(Sound):
    def forward(self, x):
        x = self.first(x) + self.middle.bias
        return x + self.last.bias
