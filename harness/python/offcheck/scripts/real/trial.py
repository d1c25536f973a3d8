"""Trying whether a shorter draft fails as the longer one does."""

import re
import time
from collections.abc import Callable

from offcheck.scripts.real.drafts import Draft
from offcheck.scripts.run import Ending

_MOST_TRIES = 20
_MOST_SECONDS = 30.0
"""For all tries together. The count ends them first, unless each needs a new interpreter."""
_SLOWER = 4
"""A draft that takes this many times as long as the first has lost a setting that kept it small."""
_FRAME = re.compile(r'^ +File "(?!.*/script\.py")(.*)", line (\d+)', re.MULTILINE)


class Trial:
    def __init__(self, run: Callable[[str, float], Ending], wanted: Ending, line: str) -> None:
        """`run` takes a script and its seconds. `line` is one that a traceback must have."""
        self._run, self._wanted, self._line = run, wanted, line
        self._tries, self._spent, self._seconds = 0, 0.0, _MOST_SECONDS
        self._frames: list[tuple[str, str]] | None = None

    @property
    def is_over(self) -> bool:
        return self._tries >= _MOST_TRIES or self._spent >= _MOST_SECONDS

    def shows(self, draft: Draft) -> bool:
        """Once a draft has shown the bug, an error counts only if it comes through the same lines."""
        if self.is_over:
            return False
        started = time.monotonic()
        ending = self._run(draft.text, self._seconds)
        frames = _FRAME.findall(ending.output)
        fails = ending.meets(self._wanted) and self._line in ending.output and self._frames in (None, frames)
        shows = fails and self._run(draft.control, self._seconds).status == 0
        took = time.monotonic() - started
        self._tries, self._spent = self._tries + 1, self._spent + took
        if shows and self._frames is None:
            self._frames, self._seconds = frames, max(_SLOWER * took, 1)
        return shows
