"""Noting which statements of the changed functions run."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import CodeType

from offcheck.worker.lines import Lines


class ChangeWatch:
    def __init__(self) -> None:
        self._numbers: dict[tuple[str, int], int] = {}
        self._lines = Lines(lambda code: False)
        self.file: str | None = None

    def start(self, statements_file: str) -> None:
        self._numbers, self._lines = _read(statements_file)
        self._lines.take()
        self.file = statements_file

    def stop(self) -> list[int]:
        """The numbers of the statements that ran since the start."""
        numbers, self._numbers, self.file = self._numbers, {}, None
        return sorted({numbers[line] for line in self._lines.take() if line in numbers})

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Tracing slows all of Python, so it is on only while the library works."""
        if not self._numbers:
            yield
            return
        self._lines.switch(True)
        try:
            yield
        finally:
            self._lines.switch(False)


@cache
def _read(statements_file: str) -> tuple[dict[tuple[str, int], int], Lines]:
    """The number of the statement that each line belongs to, and what follows their functions."""
    numbers = {
        (statement["path"], line): number
        for number, statement in enumerate(json.loads(Path(statements_file).read_bytes()))
        for line in range(statement["line"], statement["last_line"] + 1)
    }
    files = {path for path, _ in numbers}

    def is_changed(code: CodeType) -> bool:
        path = code.co_filename
        return path in files and any((path, line) in numbers for *_, line in code.co_lines())

    return numbers, Lines(is_changed)
