"""A user's hooks, put into `forward` itself as the library asks: inside `unwrap_offload_forward`."""

from types import MethodType
from typing import Any

from compressed_tensors import offload as ct
from torch import nn

from offcheck import UserHook


class _Hooked:
    """A forward function that runs hooks first. The library binds it as it would any function."""

    def __init__(self, function: Any, hooks: list[UserHook]) -> None:
        self.function, self.hooks = function, hooks

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        for hook in self.hooks:
            args, kwargs = hook(args, kwargs)
        return self.function(module, *args, **kwargs)

    def __get__(self, module: nn.Module, owner: object = None) -> MethodType:
        return MethodType(self, module)


def has_hooks(module: nn.Module) -> bool:
    function = vars(module).get("_original_forward_func") or getattr(module.forward, "__func__", None)
    return isinstance(function, _Hooked)


def add(module: Any, hook: UserHook, before: bool) -> None:
    with ct.unwrap_offload_forward(module):
        old = module.forward.__func__
        function, hooks = (old.function, old.hooks) if isinstance(old, _Hooked) else (old, [])
        module.forward = MethodType(_Hooked(function, [hook, *hooks] if before else [*hooks, hook]), module)


def remove(module: Any, number: int) -> None:
    with ct.unwrap_offload_forward(module):
        old = module.forward.__func__
        hooks = [hook for hook in old.hooks if hook.number != number]
        module.forward = MethodType(_Hooked(old.function, hooks) if hooks else old.function, module)
