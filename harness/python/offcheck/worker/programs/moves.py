"""Moving a model is a program's way to place it, which the layout replaces. A cast still happens."""

from types import MethodType
from typing import Any

import torch
from torch import nn

from offcheck.models.steps import root_of
from offcheck.worker.real.handling import caller, is_users


def keep_in_place(model: Any) -> None:
    """Libraries can still move it."""
    for part in [model] if isinstance(model, nn.Module) else [model, *root_of(model).children()]:
        # Methods, so that a copy of the model gets its own.
        vars(part).update({it.__name__: MethodType(it, part) for it in (to, cuda, _apply)})


def is_kept_in_place(model: Any) -> bool:
    """Whether it is placed, or holds a model that is."""
    return any("_apply" in vars(module) for module in root_of(model).modules())


def to(self: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_users(caller()):
        return type(self).to(self, *args, **kwargs)
    dtypes = [getattr(it, "dtype", it) for it in (*args, *kwargs.values())]
    dtype = next((it for it in dtypes if isinstance(it, torch.dtype)), None)
    return self if dtype is None else type(self).to(self, dtype=dtype)


def cuda(self: Any, *args: Any, **kwargs: Any) -> Any:
    return self if is_users(caller()) else type(self).cuda(self, *args, **kwargs)


def _apply(self: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Any other move comes here, also that of a module around the model."""
    if not is_users(caller()):
        return type(self)._apply(self, function, *args, **kwargs)
    probes = [torch.empty(0, dtype=it) for it in (torch.float64, torch.float16)]
    cast = next((new for it in probes if (new := function(it).dtype) != it.dtype), None)
    if cast is None:
        return self
    return type(self)._apply(self, lambda it: it.to(cast) if it.is_floating_point() else it, *args, **kwargs)
