"""A pytest plugin that notes whether each test passes, its time, and the library's lines that it runs.

With `--only-tests` it runs just those, in that order, and notes no lines.
"""

import json
import sys
from collections.abc import Generator
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import pytest

from power.planted import ranks

COLLECTION = "(collection)"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--notes", type=Path, required=True)
    parser.addoption("--package", type=Path, required=True)
    parser.addoption("--only-tests", type=Path)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Notes(config))


class _Notes:
    def __init__(self, config: pytest.Config) -> None:
        self._file: Path = config.getoption("notes")
        self._package: Path = config.getoption("package")
        self._prefix = f"{self._package}/"
        only = config.getoption("only_tests")
        self._only: list[str] | None = only and json.loads(only.read_text())
        self._lines: set[tuple[str, int]] = set()
        self._outcomes: set[str] = set()
        self._seconds = 0.0

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        return (yield from self._noting(COLLECTION))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        return (yield from self._noting(item.nodeid))

    def pytest_collection_modifyitems(self, items: list[pytest.Function]) -> None:
        kept = {item.nodeid: item for item in items}
        items[:] = [kept[name] for name in self._only or kept if name in kept]

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        if (count := ranks.world_size(pyfuncitem.function)) is None:
            return None
        given = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
        assert ranks.run(partial(pyfuncitem.obj, **given), count, self._lines)
        return True

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._outcomes.add(report.outcome)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._outcomes.add(report.outcome)
        self._seconds += report.duration

    def _noting(self, test: str) -> Generator[None, object, object]:
        self._lines, self._outcomes, self._seconds = set(), set(), 0.0
        self._write({"test": test, "outcome": "started"})
        sys.settrace(None if self._only else self._enter)
        try:
            return (yield)
        finally:
            sys.settrace(None)
            outcome = next((each for each in ("failed", "skipped") if each in self._outcomes), "passed")
            self._write({"test": test, "outcome": outcome, "seconds": self._seconds, "lines": [*self._lines]})

    def _write(self, note: dict[str, object]) -> None:
        with self._file.open("a") as file:
            print(json.dumps(note), file=file)

    def _enter(self, frame: FrameType, _event: str, _argument: object) -> Any:
        return self._step if frame.f_code.co_filename.startswith(self._prefix) else None

    def _step(self, frame: FrameType, _event: str, _argument: object) -> Any:
        file = frame.f_code.co_filename.removeprefix(self._prefix)
        self._lines.add((f"{self._package.name}/{file}", frame.f_lineno))
        return self._step
