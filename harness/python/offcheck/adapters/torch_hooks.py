"""A user's hooks, for a library that has no hook API of its own."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from offcheck import Declined, UserHook


class _PreHook:
    handle: Any

    def __init__(self, hook: UserHook) -> None:
        self.hook = hook

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.hook(args, kwargs)


def _as_forward(hook: UserHook, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    args, kwargs = hook(args, kwargs)
    return forward(*args, **kwargs)


def _number(function: object) -> int | None:
    if isinstance(function, partial) and function.func is _as_forward:
        return int(function.args[0].number)
    return None


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks) or _number(module.forward) is not None


def add(module: nn.Module, hook: UserHook, before: bool, native: bool = False) -> None:
    """Puts a partial in place of `forward`, or uses torch's `native` hooks, as far as the order allows."""
    if not before and _number(module.forward) is not None:
        # torch's hooks cannot run after one that has replaced `forward`.
        module.forward = _with_last(module.forward, hook)
    elif not native and "forward" not in vars(module) and not module._forward_pre_hooks:
        module.forward = partial(_as_forward, hook, module.forward)
    else:
        pre_hook = _PreHook(hook)
        pre_hook.handle = module.register_forward_pre_hook(pre_hook, prepend=before, with_kwargs=True)


def _with_last(forward: Any, hook: UserHook) -> Any:
    if _number(forward) is None:
        return partial(_as_forward, hook, forward)
    return partial(_as_forward, forward.args[0], _with_last(forward.args[1], hook))


def _without(forward: Any, number: int) -> Any:
    if _number(forward) is None:
        raise Declined("a replaced `forward` cannot be put back once the library has wrapped it")
    if _number(forward) == number:
        return forward.args[1]
    return partial(_as_forward, forward.args[0], _without(forward.args[1], number))


def remove(module: nn.Module, number: int) -> None:
    for function in module._forward_pre_hooks.values():
        if isinstance(function, _PreHook) and function.hook.number == number:
            function.handle.remove()
            return
    rest = _without(module.forward, number)
    if _number(rest) is None:
        del module.forward
    else:
        module.forward = rest
