"""A digest of what a function has returned and altered, which is the same in two processes that did the same.

It only reads attributes, and so runs none of the library's code. A tensor counts by its dtype, shape,
device and identity: reading its values would be work that the case measures.
"""

import inspect
import re
from collections import deque
from collections.abc import Iterable
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

# The objects that are looked at after one call, the nearest first.
_MOST_OBJECTS = 150
_MOST_ITEMS = 40
# Larger numbers are mostly addresses.
_LARGEST = 1 << 40
_VARYING = re.compile(r"/[^\s'\"]*|0x[0-9a-f]+|\d{12,}")


def effect(frame: FrameType, result: object) -> list[object]:
    """The result, and all that the parameters lead to, as a call returns."""
    code = frame.f_code
    count = code.co_argcount + code.co_kwonlyargcount
    count += (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    # Reading a generator's variables would keep their values alive while it waits.
    variables = {} if code.co_flags & inspect.CO_GENERATOR else frame.f_locals
    waiting = deque([result, *map(variables.get, code.co_varnames[:count])])
    seen: dict[int, tuple[int, object]] = {}
    words: list[object] = []
    with torch._C.DisableTorchFunction():
        while waiting and len(seen) < _MOST_OBJECTS:
            value = waiting.popleft()
            if (word := _word(value)) is not None:
                words.append(word)
            elif id(value) in seen:
                words.append(seen[id(value)][0])
            else:
                seen[id(value)] = len(seen), value
                label, parts = _open(value)
                words.append(label)
                waiting += parts
    return words


def _word(value: Any) -> str | None:
    """None for what has parts or an identity."""
    kind: Any = type(value)
    if kind is str:
        return _VARYING.sub("", value)
    if kind is int:
        return str(value) if abs(value) < _LARGEST else ""
    if value is None or kind in (bool, float, torch.dtype, torch.device, torch.Size):
        return str(value)
    return str(kind.__name__) if issubclass(kind, type | FunctionType | MethodType | ModuleType) else None


def _open(value: Any) -> tuple[object, Iterable[object]]:
    """What an object is, and its parts."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return (kind.__name__, value.dtype, value.shape, value.device, value.requires_grad), ()
    if issubclass(kind, set | frozenset):
        return sorted(_word(it) or "" for it in value), ()
    if kind in (list, tuple):
        return len(value), value[:_MOST_ITEMS]
    if issubclass(kind, dict):
        items = list(dict.items(value))[:_MOST_ITEMS]
        # torch numbers its hooks through the whole process.
        return [_word(key) if type(key) is str else "" for key, _ in items], [it for _, it in items]
    attributes = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else {}
    # A module has many empty tables of hooks.
    named = sorted(
        it for it in attributes if not (issubclass(type(attributes[it]), dict) and not attributes[it])
    )
    return (kind.__name__, named), [attributes[it] for it in named]
