"""The rule for subclasses: one is tested through each method that it overrides."""

import inspect

from offcheck.adapter import Adapter

_METHODS = [name for name, value in vars(Adapter).items() if inspect.isfunction(value)]


def overridden(adapter: Adapter, attribute: str) -> set[str]:
    """The methods that have changed below the class that set the attribute, which says nothing of them."""
    cls = type(adapter)
    owner = cls if attribute in vars(adapter) else next(it for it in cls.__mro__ if attribute in vars(it))
    return {
        name for name in _METHODS if getattr(cls, name) is not getattr(owner, name, getattr(Adapter, name))
    }
