"""Noting which statements of the changed functions run, and what those functions do."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import CodeType, FrameType

from offcheck.adapter import Adapter
from offcheck.wire import Json
from offcheck.worker.change.effects import effect
from offcheck.worker.lines import Lines
from offcheck.worker.loading import name_in_library

# The first calls of each function in a case.
_MOST_CALLS = 40


class ChangeWatch:
    def __init__(self, adapter: Adapter) -> None:
        self._read = cache(partial(_Edits, adapter))
        self._edits: _Edits | None = None
        self._effects: dict[int, list[str]] = defaultdict(list)
        self.file: str | None = None

    def start(self, file: str, effects: bool = False) -> None:
        self._edits, self.file = self._read(file), file
        self._edits.lines.take()
        self._edits.lines.on_return = self._note if effects else None
        self._effects.clear()

    def stop(self) -> Json:
        """The protocol's `Watched`, of the time since the start."""
        edits, self._edits, self.file = self._edits, None, None
        ran = {edits.numbers[it] for it in edits.lines.take() if it in edits.numbers} if edits else set()
        digests = {nth: hashlib.sha256(ascii(it).encode()).hexdigest() for nth, it in self._effects.items()}
        return {"ran": sorted(ran), "effects": digests}

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Tracing slows all of Python, so it is on only while the library works."""
        if not (edits := self._edits):
            yield
            return
        edits.lines.switch(True)
        try:
            yield
        finally:
            edits.lines.switch(False)

    def _note(self, frame: FrameType, result: object) -> None:
        nth = self._edits.function_of(frame.f_code) if self._edits else None
        if nth is not None and len(self._effects[nth]) < _MOST_CALLS:
            try:
                self._effects[nth].append(repr(effect(frame, result)))
            except Exception as error:
                # It would otherwise be raised in the library.
                self._effects[nth].append(type(error).__name__)


class _Edits:
    """The protocol's `Edits`. The baseline has none of its statements, which are in other files."""

    def __init__(self, adapter: Adapter, file: str) -> None:
        edits = json.loads(Path(file).read_bytes())
        self.numbers = {
            (statement["path"], line): number
            for number, statement in enumerate(edits["statements"])
            for line in range(statement["line"], statement["last_line"] + 1)
        }
        """The number of the statement that each line belongs to."""
        self._paths = {path for path, _ in self.numbers}
        self._functions = {tuple(it): nth for nth, it in enumerate(edits["functions"])}
        self._name = cache(partial(name_in_library, adapter))
        self.lines = Lines(self._is_changed)

    def function_of(self, code: CodeType) -> int | None:
        """An inner function counts as the one around it, and a comprehension or lambda as none."""
        outer = code.co_qualname.partition(".<locals>.")[0]
        return None if "<" in code.co_name else self._functions.get((self._name(code.co_filename), outer))

    def _is_changed(self, code: CodeType) -> bool:
        path = code.co_filename
        has_line = path in self._paths and any((path, line) in self.numbers for *_, line in code.co_lines())
        return has_line or self.function_of(code) is not None
