"""Real data-parallel and compiled wrappers that neither scatter nor compile."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch._dynamo.eval_frame import OptimizedModule


@dataclass
class Uncompiled:
    """Stands where a compiled function would. Its type tells it from a library's wrapper."""

    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def data_parallel(module: nn.Module) -> nn.Module:
    """As on a machine without GPUs, where it only calls its module."""
    wrapper: nn.DataParallel[nn.Module] = nn.DataParallel.__new__(nn.DataParallel)
    nn.Module.__init__(wrapper)
    wrapper.module, wrapper.device_ids = module, []
    return wrapper


def wrap(module: nn.Module, style: str) -> nn.Module:
    if style == "compiled":
        return OptimizedModule(module, Uncompiled)  # type: ignore[arg-type]
    return data_parallel(module)
