"""A user's models."""

import torch
from torch import nn


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.mix = nn.Linear(4, 4), nn.Bilinear(4, 4, 4)

    def forward(self, x):
        return self.mix(x, self.first(x))


def mixer():
    return Mixer(), {"x": torch.ones(2, 4)}


def plain():
    return nn.Sequential(nn.Linear(4, 4)), {"input": torch.ones(2, 4)}
