"""Which lines of the library run. Tracing is slow, so it is on only while offcheck asks for it."""

import inspect
import linecache
import re
import sys
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from offcheck.adapter import Adapter
from offcheck.wire import Json, printable
from offcheck.worker.loading import USER_MODULE, packages_of


def function_of(code: CodeType) -> str:
    """Its qualified name, without comprehensions, which have frames only before Python 3.12."""
    return re.sub(r"\.<\w+>", "", code.co_qualname)


class Tracer:
    """Follows the adapter's `packages`. A user's adapter and the files beside it count as library too."""

    def __init__(self, adapter: Adapter) -> None:
        self._packages = packages_of(adapter)
        own = getattr(sys.modules.get(USER_MODULE), "__file__", None)
        self._folder = Path(own).parent if own else None
        self._files: dict[str, str | None] = {}
        self._interrupted: Any = None
        """What traces otherwise, as under `--coverage`."""
        self._ran: dict[tuple[str, int], str] = {}

    def switch(self, on: bool) -> list[Json]:
        """Starts or stops. Returns the lines run since the last start, in the order that each first ran."""
        if sys.gettrace() != self._enter:
            self._interrupted = sys.gettrace()
        sys.settrace(self._enter if on else self._interrupted)
        ran, self._ran = self._ran, {}
        return [
            {"file": self._files[path], "function": function, "line": number, "text": printable(text)}
            for (path, number), function in ran.items()
            if (text := linecache.getline(path, number).strip())
        ]

    def _enter(self, frame: FrameType, _event: str, _argument: object) -> Any:
        code = frame.f_code
        if code.co_filename not in self._files:
            module = str(frame.f_globals.get("__name__", ""))
            self._files[code.co_filename] = self._name(Path(code.co_filename), module)
        # The bodies of modules and classes run on import, which only the first case of a process does.
        is_function = code.co_flags & inspect.CO_OPTIMIZED
        return self._step if is_function and self._files[code.co_filename] else None

    def _step(self, frame: FrameType, event: str, _argument: object) -> Any:
        place = frame.f_code.co_filename, frame.f_lineno
        if event == "line" and place not in self._ran:
            self._ran[place] = function_of(frame.f_code)
        return self._step

    def _name(self, path: Path, module: str) -> str | None:
        """A library file's path from the folder that holds its package."""
        if module.partition(".")[0] in self._packages:
            depth = module.count(".") + 1 + (path.name == "__init__.py")
            return printable("/".join(path.parts[-depth:]))
        return printable(path.name) if path.parent == self._folder else None
