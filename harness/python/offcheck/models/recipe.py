"""All that is needed to build a model again, as data that a case file can hold."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from offcheck.wire import Json


class Unbuildable(Exception):
    """No small form of the model runs. The message is the reason for which it is skipped."""


@dataclass(frozen=True)
class Recipe:
    library: str
    """The package in `offcheck.models` whose `build` makes it."""
    architecture: str
    """The name of its class in that library."""
    config: Json
    """The settings that differ from the class's defaults."""
    inputs: Json
    """The keyword arguments of a call, as `make_inputs` reads them."""
    weights: str | None = None
    """At full size, the hub id or folder that it is loaded from. `config` is then empty."""


def make_inputs(spec: Any) -> Any:
    """{"randn": SHAPE} and {"tensor": VALUES} stand for tensors. All else stands for itself."""
    if isinstance(spec, list):
        return [make_inputs(each) for each in spec]
    if not isinstance(spec, dict):
        return spec
    if "randn" in spec:
        return torch.randn(spec["randn"], generator=torch.Generator().manual_seed(sum(spec["randn"])))
    if "tensor" in spec:
        return torch.tensor(spec["tensor"])
    return {name: make_inputs(each) for name, each in spec.items()}


def fill(model: nn.Module) -> None:
    """Many tensors start as zeros or ones, which would hide a lost value."""
    generator = torch.Generator().manual_seed(0)
    for tensor in {id(each): each for each in model.state_dict(keep_vars=True).values()}.values():
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            noise = 0.05 * torch.randn(tensor.shape, generator=generator)
            # A buffer may be a variance.
            tensor.data.add_(noise if isinstance(tensor, nn.Parameter) else noise.abs())
