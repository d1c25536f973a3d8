"""A user's hook, in each style in which the library writes its own."""

from typing import Any

from diffusers import CacheMixin
from diffusers.hooks import HookRegistry, ModelHook, hooks
from torch import nn

from offcheck import UserHook


class _UsersHook(ModelHook):  # type: ignore[misc]
    def __init__(self, hook: UserHook) -> None:
        super().__init__()
        self.hook = hook


class ReplacingForward(_UsersHook):
    def new_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self.hook(args, kwargs)
        return self.fn_ref.original_forward(*args, **kwargs)


class BeforeForward(_UsersHook):
    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return self.hook(args, kwargs)


class EditingModule(_UsersHook):
    """Changes its module when it is registered, and undoes that when it is removed."""

    def initialize_hook(self, module: nn.Module) -> nn.Module:
        self.handle = module.register_forward_pre_hook(self._run, with_kwargs=True)
        return module

    def deinitalize_hook(self, module: nn.Module) -> nn.Module:  # The library's spelling.
        self.handle.remove()
        return module

    def _run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.hook(args, kwargs)


class Visits:
    def __init__(self) -> None:
        self.count = 0

    def reset(self) -> None:
        """There is nothing to free, and the library drops a state once it is reset."""


class Stateful(_UsersHook):
    """Keeps a state for each context, as the library's caches do.

    Each call does to the whole model what a pipeline does: it enters two contexts, and then resets the
    hooks. It works only if each state was visited once, so a lost, shared or stale one spoils the output.
    """

    _is_stateful = True

    def __init__(self, hook: UserHook, model: nn.Module) -> None:
        super().__init__(hook)
        self.model, self.states = model, hooks.StateManager(Visits)

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        counts = []
        for name in ("cond", "uncond"):
            with CacheMixin.cache_context(self.model, name):
                self.states.get_state().count += 1
                counts.append(self.states.get_state().count)
        HookRegistry.check_if_exists_or_initialize(self.model).reset_stateful_hooks()
        return self.hook(args, kwargs) if counts == [1, 1] else (args, kwargs)

    def reset_state(self, module: nn.Module) -> None:
        self.states.reset()


STYLES = ["pre_forward", "initialize_hook", *["stateful"] * hasattr(hooks, "StateManager")]
