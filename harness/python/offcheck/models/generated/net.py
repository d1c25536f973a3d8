"""The model that holds generated layers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from offcheck.models.generated.layers import WIDTH, Layer


class Block(nn.Module):
    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x).sin()  # type: ignore[no-any-return]


class Net(nn.Module):
    _no_split_modules = ["Block", "Listed", "Keyed"]  # noqa: RUF012

    def __init__(self, blocks: int, block: Sequence[Layer], after: Sequence[Layer]) -> None:
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block([make(self.stem) for make in block]) for _ in range(blocks))
        self.after = [f"after{index}" for index in range(len(after))]
        for name, make in zip(self.after, after, strict=True):
            self.add_module(name, make(self.stem))

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        for name in self.after:
            x = getattr(self, name)(x)
        return x  # type: ignore[no-any-return]


def run(model: Any, inputs: Any) -> None:
    """A forward before offloading, which may leave state behind. A pipeline moves its inputs itself."""
    model(inputs["x"].to(next(model.parameters()).device if isinstance(model, nn.Module) else "cpu"))


def seeded(host: Callable[..., Any], **design: Any) -> Any:
    """Each side builds its own model, since a copy would lose attributes and views."""
    torch.default_generator.manual_seed(0)
    return host(**design)
