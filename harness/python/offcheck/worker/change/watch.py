"""Noting which statements of the changed functions run."""

import inspect
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any


class ChangeWatch:
    def __init__(self) -> None:
        self._files: dict[str, _File] = {}
        self._ran: set[int | None] = set()
        self._other: Any = None
        """What traces besides, as under `--coverage`."""

    def start(self, statements_file: str) -> None:
        self._files, self._ran = _read(statements_file), set()

    def stop(self) -> list[int]:
        """The numbers of the statements that ran since the start."""
        self._files = {}
        return sorted(number for number in self._ran if number is not None)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Tracing slows all of Python, so it is on only while the library works."""
        if not self._files:
            yield
            return
        self._other = sys.gettrace()
        sys.settrace(self._enter)
        try:
            yield
        finally:
            sys.settrace(self._other)

    def _enter(self, frame: FrameType, event: str, argument: object) -> Any:
        other = self._other and self._other(frame, event, argument)
        file = self._files.get(frame.f_code.co_filename)
        return self._follow(file.numbers, other) if file and file.has(frame.f_code) else other

    def _follow(self, numbers: dict[int, int], other: Any) -> Any:
        def step(frame: FrameType, event: str, argument: object) -> Any:
            if event == "line":
                self._ran.add(numbers.get(frame.f_lineno))
            if other:
                other(frame, event, argument)
            return step

        return step


class _File:
    def __init__(self) -> None:
        self.numbers: dict[int, int] = {}
        """The number of the statement that each line belongs to."""
        self._has: dict[tuple[int, str], bool] = {}

    def has(self, code: CodeType) -> bool:
        key = code.co_firstlineno, code.co_name
        if key not in self._has:
            is_function = bool(code.co_flags & inspect.CO_OPTIMIZED)
            self._has[key] = is_function and any(line in self.numbers for *_, line in code.co_lines())
        return self._has[key]


@cache
def _read(statements_file: str) -> dict[str, _File]:
    files: dict[str, _File] = {}
    for number, statement in enumerate(json.loads(Path(statements_file).read_bytes())):
        lines = range(statement["line"], statement["last_line"] + 1)
        files.setdefault(statement["path"], _File()).numbers.update(dict.fromkeys(lines, number))
    return files
