"""Hides from a release the optional packages that keep it from being imported.

`python -m offcheck.worker.hiding LIBRARY STATEMENT` prints those that the statement fails beside.
"""

import os
import re
import sys
import traceback
from collections.abc import Collection, Iterable
from functools import cache
from importlib.metadata import distributions, packages_distributions
from pathlib import Path

# The engine puts this file into a folder of the release, with a package on each line.
_LIST = "offcheck-hidden.txt"
# Libraries call these optional, but offload nothing without them.
_NEEDED = ("torch", "numpy", "safetensors", "accelerate")


def hide_listed(folders: Iterable[str]) -> None:
    for file in filter(os.path.isfile, (Path(folder, _LIST) for folder in folders)):
        _hide(file.read_text().split())


def _hide(packages: Iterable[str]) -> None:
    """Importing them then fails, and `find_spec` finds nothing."""
    sys.modules.update(dict.fromkeys(packages))  # type: ignore[arg-type]


def unsuited(library: str, statement: str) -> list[str]:
    """Nothing if the statement works as it is, or if no hiding helps."""
    hidden: list[str] = []
    while (suspects := _try(statement, hidden)) is not None:
        suspect = next((each for each in suspects if each in _optional(library) and each not in hidden), None)
        if suspect is None:
            return []
        hidden.append(suspect)
    for suspect in hidden[:-1]:
        if _try(statement, fewer := [each for each in hidden if each != suspect]) is None:
            hidden = fewer
    return hidden


def _try(statement: str, hidden: Collection[str]) -> list[str] | None:
    """None if it works. Otherwise the packages that it met, with the likeliest cause first."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        before = set(sys.modules)
        try:
            _hide(hidden)
            exec(statement, {})
        except BaseException as error:
            latest = [name for name in reversed(sys.modules) if name not in before]
            met = dict.fromkeys(name.partition(".")[0] for name in [*_blamed(error), *latest])
            os.write(writing, " ".join(met).encode())
            os._exit(1)
        os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as said:
        suspects = said.read().split()
    return suspects if os.waitpid(child, 0)[1] else None


def _blamed(error: BaseException | None) -> list[str]:
    """The modules that an error and its causes passed through, from the outside in, or could not import."""
    if error is None:
        return []
    passed = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    named = [error.name] if isinstance(error, ImportError) and error.name else []
    return [*passed, *named, *_blamed(error.__context__)]


@cache
def _optional(library: str) -> set[str]:
    """The installed top-level packages that the library does not require, even through others."""

    def tidy(name: str) -> str:
        return re.sub(r"[-_.]+", "-", name).lower()

    required, waiting = set(), [library, "offcheck", *_NEEDED]
    while waiting:
        if (name := tidy(waiting.pop())) not in required:
            required.add(name)
            lines = next((each.requires for each in distributions(name=name)), None) or ()
            waiting += [
                re.split(r"[^\w.-]", line)[0] for line in lines if not re.search(r"\bextra *==", line)
            ]
    owners = packages_distributions().items()
    return {package for package, names in owners if required.isdisjoint(map(tidy, filter(None, names)))}


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as answer:
        # What a library prints stays out of the answer.
        os.dup2(2, 1)
        # Once, and not in each fork.
        import torch  # noqa: F401

        answer.write("\n".join(unsuited(*sys.argv[1:])))
    # Taking torch apart is slow.
    os._exit(0)
