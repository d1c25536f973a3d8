"""Standing between a program and the functions with which it loads or offloads a model."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import wraps
from pkgutil import resolve_name
from typing import Any, ClassVar

from offcheck.adapter import Adapter


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    placement: Mapping[str, object] | None
    """As in an adapter's `loaders`. None for one of its `placers`."""

    def as_written(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def first_argument(self) -> Any:
        return next(iter((*self.args, *self.kwargs.values())), None)

    def places(self) -> bool:
        """Whether it says where the model goes."""
        return self.placement is None or any(self._by_name()[1].get(it) is not None for it in self.placement)

    def with_placement(self, **ours: Any) -> Any:
        """Without `ours`, it gives a plain model."""
        args, kwargs = self._by_name()
        plain = self.placement or {}
        kwargs = {name: value for name, value in kwargs.items() if name not in plain}
        kwargs |= {name: value for name, value in plain.items() if value is not None}
        return self.function(*args, **kwargs | ours)

    def _by_name(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """From the first argument that is about placement, all are given by name."""
        parameters = inspect.signature(self.function).parameters.values()
        names = [it.name for it in parameters if it.kind is it.POSITIONAL_OR_KEYWORD][: len(self.args)]
        first = next((at for at, name in enumerate(names) if name in (self.placement or {})), len(self.args))
        return self.args[:first], dict(zip(names[first:], self.args[first:], strict=False)) | self.kwargs


class Interception:
    """It is set up before any of the program's imports, which may take the functions by name."""

    handler: ClassVar[Callable[[Call], Any] | None] = None
    """None while a call is under way, so that only the outermost is ours."""

    @classmethod
    def set_up(cls, adapter: Adapter) -> None:
        for name, placement in {**adapter.loaders, **dict.fromkeys(adapter.placers)}.items():
            owner, _, attribute = name.replace(":", ":.").rpartition(".")
            # A release may lack any of them.
            with suppress(ImportError, AttributeError):
                cls._replace(resolve_name(owner.replace(":.", ":")), attribute, placement)

    @classmethod
    def _replace(cls, owner: Any, attribute: str, placement: Mapping[str, object] | None) -> None:
        original = inspect.getattr_static(owner, attribute, None) or getattr(owner, attribute)
        kind = type(original) if isinstance(original, (classmethod, staticmethod)) else None
        function = original.__func__ if kind else original

        @wraps(function)
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            handler, cls.handler = cls.handler, None
            try:
                return (
                    handler(Call(function, args, kwargs, placement)) if handler else function(*args, **kwargs)
                )
            finally:
                cls.handler = handler

        setattr(owner, attribute, kind(intercepted) if kind else intercepted)
