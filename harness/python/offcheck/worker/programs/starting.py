"""Running a script, a module or a pytest suite, one step at a time."""

import atexit
import os
import runpy
import sys
from collections.abc import Callable, Generator
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from offcheck.importing import BadInput

PROGRAM = "program"
"""The one step of a program that is no suite."""


class Steps(Protocol):
    def begin(self, name: str) -> None:
        """Returns when the step is wanted."""

    def end(self, error: BaseException | None) -> None: ...


class Skipped(Exception):
    """A test that was not meant to pass."""


def check(run: str) -> None:
    if not Path(run).is_file() and (run.endswith(".py") or not (_command(run) or _is_module(run))):
        raise BadInput(f"there is no file {run}, and {sys.executable} has no module or command of that name")


def start(run: str, args: list[str], wanted: list[str] | None, scratch: str, steps: Steps) -> None:
    """Of a suite, only the `wanted` tests run, or else all. It raises if no step can be taken."""
    sys.argv = [run, *args]
    is_file = Path(run).is_file()
    sys.path.insert(0, os.path.dirname(os.path.abspath(run)) if is_file else os.getcwd())
    if run == "pytest" and not is_file:
        return _suite(args, wanted, scratch, steps)
    steps.begin(PROGRAM)
    atexit._clear()
    try:
        try:
            if is_file:
                runpy.run_path(run, run_name="__main__")
            elif command := _command(run):
                sys.exit(command()())
            else:
                runpy.run_module(run, run_name="__main__", alter_sys=True)
        finally:
            atexit._run_exitfuncs()
    except BaseException as error:
        steps.end(None if isinstance(error, SystemExit) and not error.code else error)
    else:
        steps.end(None)


def _command(name: str) -> Callable[[], Any] | None:
    return next((each.load for each in entry_points(group="console_scripts", name=name)), None)


def _is_module(name: str) -> bool:
    """Only its top, since looking below that would run its code."""
    top = name.partition(".")[0]
    return top.isidentifier() and (Path(top).is_dir() or Path(f"{top}.py").is_file() or bool(find_spec(top)))


def _suite(args: list[str], wanted: list[str] | None, scratch: str, steps: Steps) -> None:
    import pytest

    class Plugin:
        error: BaseException | None = None

        @pytest.hookimpl(trylast=True)
        def pytest_collection_modifyitems(self, items: list[Any]) -> None:
            if wanted is not None:
                found = {item.nodeid: item for item in items}
                if absent := [name for name in wanted if name not in found]:
                    pytest.exit(f"it has no test {absent[0]}")
                items[:] = [found[name] for name in wanted]

        @pytest.hookimpl(hookwrapper=True)
        def pytest_runtest_protocol(self, item: Any) -> Generator[None, Any, None]:
            self.error = None
            steps.begin(item.nodeid)
            yield
            steps.end(self.error)

        @pytest.hookimpl(hookwrapper=True, tryfirst=True)
        def pytest_runtest_makereport(self, call: Any) -> Generator[None, Any, None]:
            report = (yield).get_result()
            if self.error is None and report.skipped:
                self.error = Skipped("it is skipped, or expected to fail")
            elif self.error is None and report.failed:
                self.error = call.excinfo.value if call.excinfo else AssertionError(report.longreprtext)

    # All tests run in this process, and none stops the others.
    ours = ["-o", f"cache_dir={scratch}/pytest", "--maxfail=0", *["-n0"] * bool(find_spec("xdist"))]
    if (status := pytest.main([*args, *ours], plugins=[Plugin()])) > pytest.ExitCode.TESTS_FAILED:
        raise SystemExit(int(status))
