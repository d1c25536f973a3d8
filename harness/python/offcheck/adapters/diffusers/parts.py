"""The components of generated pipelines."""

from typing import Any, ClassVar

import torch
from diffusers import ConfigMixin, ModelMixin
from diffusers.configuration_utils import register_to_config
from torch import Tensor, nn

from offcheck.models.generated.layers import WIDTH
from offcheck.models.generated.net import Net


class Head(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(x)  # type: ignore[no-any-return]


class Foreign(nn.Module):
    """A model of another library, such as transformers, which knows nothing of diffusers' hooks."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def get_memory_footprint(self) -> int:
        return sum(each.numel() * each.element_size() for each in self.parameters())


class ForeignNet(Net, Foreign):
    pass


class ForeignHead(Head, Foreign):
    pass


class OwnNet(Net, ModelMixin, ConfigMixin):  # type: ignore[misc]
    design: ClassVar[dict[str, Any]] = {}
    """It holds functions, which a configuration cannot."""

    @register_to_config  # type: ignore[untyped-decorator]
    def __init__(self) -> None:
        super().__init__(**OwnNet.design)


class OwnHead(Head, ModelMixin, ConfigMixin):  # type: ignore[misc]
    _no_split_modules: ClassVar[list[str]] = []

    @register_to_config  # type: ignore[untyped-decorator]
    def __init__(self) -> None:
        super().__init__()


def own_net(**design: Any) -> Any:
    OwnNet.design = design
    return OwnNet()
