"""Which lines of the library run. Tracing is slow, so it is on only while offcheck asks for it."""

import inspect
import linecache
import re
import sys
from collections.abc import Callable
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any

from offcheck.adapter import Adapter
from offcheck.wire import Json, printable
from offcheck.worker.loading import name_in_library


def function_of(code: CodeType) -> str:
    """Its qualified name, without comprehensions, which have frames only before Python 3.12."""
    return re.sub(r"\.<\w+>", "", code.co_qualname)


Ran = dict[tuple[str, int], str]
"""The file and number of each line, with its function."""
_EVERY: list["Lines"] = []


def hand_up() -> list[Ran]:
    """In a fork: what it has run, for its parent to `take_in`."""
    return [each.take() for each in _EVERY]


def take_in(ran: list[Ran]) -> None:
    for each, more in zip(_EVERY, ran, strict=False):
        each._ran |= more


class Lines:
    """Notes the lines that run in the functions that are `wanted`."""

    def __init__(self, wanted: Callable[[CodeType], object]) -> None:
        self._wanted = wanted
        self._follows: dict[tuple[str, int, str], object] = {}
        self._ran: Ran = {}
        self.on_return: Callable[[FrameType, object], None] | None = None
        _EVERY.append(self)
        self._other: Any = None
        """What traces besides, as under `--coverage`."""

    def switch(self, on: bool) -> None:
        if sys.gettrace() != self._enter:
            self._other = sys.gettrace()
        sys.settrace(self._enter if on else self._other)

    def take(self) -> Ran:
        """The lines since the last call, in the order that each first ran."""
        ran, self._ran = self._ran, {}
        return ran

    def _enter(self, frame: FrameType, event: str, argument: object) -> Any:
        code, other = frame.f_code, self._other and self._other(frame, event, argument)
        key = code.co_filename, code.co_firstlineno, code.co_name
        if key not in self._follows:
            # The bodies of modules and classes run on import, which only the first case of a process does.
            self._follows[key] = code.co_flags & inspect.CO_OPTIMIZED and self._wanted(code)
        return partial(self._step, other) if self._follows[key] else other

    def _step(self, other: Any, frame: FrameType, event: str, argument: object) -> Any:
        if event == "line" and (line := (frame.f_code.co_filename, frame.f_lineno)) not in self._ran:
            self._ran[line] = function_of(frame.f_code)
        elif event == "return" and self.on_return:
            self.on_return(frame, argument)
        if other:
            other(frame, event, argument)
        return frame.f_trace


class Tracer:
    """Follows all of the library."""

    def __init__(self, adapter: Adapter) -> None:
        self._name = cache(partial(name_in_library, adapter))
        self._lines = Lines(lambda code: self._name(code.co_filename))
        self.is_on = False

    def switch(self, on: bool) -> list[Json]:
        """Starts or stops. Returns the lines run since the last start."""
        self._lines.switch(on)
        self.is_on = on
        return [
            {"file": self._name(path), "function": function, "line": number, "text": printable(text)}
            for (path, number), function in self._lines.take().items()
            if (text := linecache.getline(path, number).strip())
        ]
