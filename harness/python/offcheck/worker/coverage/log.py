"""Writing down what runs, each thing once. A line of the log is a JSON list:

[FILE, FROM, TO]                    execution went from one line to another, 0 being outside the function
[FILE, FUNCTION, PARAMETER, USE]    a call gave a parameter one of `USES`
"""

import inspect
import json
import os
import sys
from functools import reduce
from types import CodeType, FrameType
from typing import Any

from offcheck.worker.coverage.scope import Scope

VARIABLE = "OFFCHECK_COVERAGE_LOG"
"""The engine sets this to the path of the log."""
DEFAULT, OTHER, FROM_OUTSIDE = USES = ("its default", "another value", "another value, from outside")


class Log:
    """Follows this thread from now on, and that of each fork."""

    def __init__(self, scope: Scope, path: str) -> None:
        self._names = {str(path): name for name, path in scope.files.items()}
        self._packages = {name.partition("/")[0].removesuffix(".py") for name in scope.files}
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND)
        self._written: set[tuple[object, ...]] = set()
        self._defaults: dict[CodeType, dict[str, object]] = {}
        sys.settrace(self._enter)

    def _write(self, entry: tuple[object, ...]) -> None:
        if entry not in self._written:
            self._written.add(entry)
            os.write(self._file, f"{json.dumps(entry)}\n".encode())

    def _enter(self, frame: FrameType, _event: str, _argument: object) -> Any:
        file = self._names.get(frame.f_code.co_filename)
        return None if file is None else self._follow(frame, file)

    def _follow(self, frame: FrameType, file: str) -> Any:
        last = 0
        # A generator is entered again each time that it is resumed.
        if frame.f_lineno == frame.f_code.co_firstlineno:
            self._note_arguments(frame, file)

        def step(frame: FrameType, event: str, _argument: object) -> Any:
            nonlocal last
            line = frame.f_lineno if event == "line" else 0
            # An error takes neither branch of the line that raised it.
            if event != "exception":
                self._write((file, last, line))
            last = line
            return step

        return step

    def _note_arguments(self, frame: FrameType, file: str) -> None:
        code = frame.f_code
        if code not in self._defaults:
            self._defaults[code] = _defaults_of(frame)
        if not self._defaults[code]:
            return
        caller = str(frame.f_back and frame.f_back.f_globals.get("__name__")).partition(".")[0]
        for name, default in self._defaults[code].items():
            value = frame.f_locals.get(name, default)
            same = value is default or (type(value) is type(default) and (value == default) is True)
            use = DEFAULT if same else OTHER if caller in self._packages else FROM_OUTSIDE
            self._write((file, code.co_qualname, name, use))


def _defaults_of(frame: FrameType) -> dict[str, object]:
    """Only for a function that callers outside the library may use."""
    first, *rest = parts = frame.f_code.co_qualname.split(".")
    if any(part.startswith(("_", "<")) and part != "__init__" for part in parts):
        return {}
    function = reduce(lambda owner, name: getattr(owner, name, None), rest, frame.f_globals.get(first))
    parameters = inspect.signature(function).parameters.values() if callable(function) else ()
    return {each.name: each.default for each in parameters if each.default is not each.empty}
