"""Events, and the expression by which a script can name a value."""

import inspect
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any, Literal

import torch
from torch import nn

from offcheck.contract import Layout
from offcheck.scripts import syntax
from offcheck.scripts.definitions import Definitions

# Marks inside an expression. `repr` escapes all three, so no text from a case can be taken for one.
RESULT = re.compile("\0(\\d+)\0")
"""The result of the event with this number."""
UNKNOWN = "\1"
"""A value that no expression gives."""
LIVE = "\2"
"""Comes from an answer of the library. A literal in its place would keep a bug that the library has lost."""


@dataclass(eq=False)
class Event:
    """One thing that the adapter did."""

    number: int
    text: str
    form: Literal["expression", "traced", "with", "open"] = "expression"
    """`traced` is a call of the adapter's own code, and `open` a `with` that outlasts its step."""
    kept: bool = False
    """Whether a script must repeat it, even if nothing uses its result."""
    member: str | None = None
    """The attribute of the adapter that it reads, or only keeps up to date."""
    result: object = None
    inner: list["Event"] = field(default_factory=list)

    @property
    def mark(self) -> str:
        return f"\0{self.number}\0{LIVE * (LIVE in self.text)}{UNKNOWN * (UNKNOWN in self.text)}"


def _is_temporary(value: object) -> bool:
    return isinstance(value, (str, PurePath)) and str(value).startswith(tempfile.gettempdir())


def is_atom(value: object) -> bool:
    """Whether equal values are interchangeable, in this run and the next."""
    if type(value) is tuple:
        return all(map(is_atom, value))
    kinds = (type(None), bool, int, float, str, bytes, slice, torch.device, torch.dtype, torch.Size)
    return type(value) in kinds and not _is_temporary(value)


class Speller:
    longest_dict = 60.0
    """Characters. A longer one gets a line for each entry."""

    def __init__(self, namespace: dict[str, Any], definitions: Definitions) -> None:
        self._namespace, self._given, self._definitions = namespace, set(namespace) - {"adapter"}, definitions
        self.results: dict[int, Event] = {}
        """By the identity of an object, the event that gave it."""

    def variables(self) -> dict[str, Any]:
        return {name: value for name, value in self._namespace.items() if name not in self._given}

    def is_literal(self, value: object) -> bool:
        """Whether it is data that the adapter was given or has made up, and nothing else refers to."""
        if type(value) in (list, tuple, set, dict, Counter, defaultdict):
            return id(value) not in self.results and not self._variable(value)
        return is_atom(value) or isinstance(value, Layout)

    def _variable(self, value: object) -> str | None:
        for name, other in self.variables().items():
            if other is value:
                return name + LIVE * (name == "device_map")
        return None

    def __call__(self, value: Any) -> str:
        if is_atom(value):
            return syntax.device(str(value)) if isinstance(value, torch.device) else self._data(value)
        if found := self._variable(value) or next(self._places(value), None):
            return found
        if id(value) in self.results:
            return self.results[id(value)].mark
        if type(value) in (list, tuple, set, dict):
            return self._data(value)
        if isinstance(value, Layout):
            return syntax.call("Layout", *map(self, vars(value).values()))
        return self._definitions.name_of(value) or UNKNOWN

    def index(self, key: Any) -> str:
        """What goes between square brackets."""
        if isinstance(key, slice):
            ends = (key.start, key.stop, *[key.step] * (key.step is not None))
            return ":".join("" if each is None else self(each) for each in ends)
        return ", ".join(map(self.index, key)) if type(key) is tuple and len(key) > 1 else self(key)

    def _data(self, value: Any) -> str:
        if isinstance(value, dict):
            entries = [f"{self(key)}: {self(each)}" for key, each in value.items()]
            long = sum(map(len, entries)) > self.longest_dict
            return (
                "{"
                + ("".join(f"\n    {each}," for each in entries) + "\n" if long else ", ".join(entries))
                + "}"
            )
        if type(value) not in (list, tuple, set) or not value:
            return repr(value)
        items = ", ".join(map(self, value))
        if isinstance(value, tuple):
            return f"({items},)" if len(value) == 1 else f"({items})"
        return f"[{items}]" if isinstance(value, list) else f"{{{items}}}"

    def _places(self, value: object) -> Iterator[str]:
        """Expressions for a folder, a module or a tensor that a variable leads to."""
        for name, root in self.variables().items():
            if _is_temporary(value) and _is_temporary(root) and str(value) == str(root):
                convert = "str" if isinstance(value, str) else "Path"
                yield name if type(value) is type(root) else f"{convert}({name})"
        if isinstance(value, (nn.Module, torch.Tensor)):
            yield from (text for each, text in self._parts() if each is value)

    def _parts(self) -> Iterator[tuple[object, str]]:
        for name, root in self.variables().items():
            for path, module in root.named_modules() if isinstance(root, nn.Module) else ():
                yield module, syntax.module_at(name, path)
                # Reading any other kind of mapping may load the tensor.
                for slots in (each for each in (module._parameters, module._buffers) if type(each) is dict):
                    for key, tensor in slots.items():
                        yield tensor, syntax.tensor_at(name, syntax.join(path, key))

    def arguments(
        self, function: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> str:
        """Without the keywords that only repeat a default."""
        defaults = {}
        with suppress(ValueError, TypeError):
            defaults = {name: each.default for name, each in inspect.signature(function).parameters.items()}
        named = {name: self(value) for name, value in kwargs.items()}
        given = (
            f"{name}={text}"
            for name, text in named.items()
            if not (name in defaults and is_atom(defaults[name]) and text == self(defaults[name]))
        )
        return ", ".join([*map(self, args), *given])
