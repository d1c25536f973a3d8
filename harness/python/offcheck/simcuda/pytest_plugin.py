"""`pytest --sim-cuda N` runs a test suite on N simulated CUDA devices. Without the flag it does nothing.

With `--sim-races` as well, a test fails if its streams race.
"""

from collections.abc import Generator
from typing import Any

import pytest

from offcheck import simcuda
from offcheck.simcuda import _races


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("offcheck")
    group.addoption(
        "--sim-cuda",
        type=int,
        metavar="N",
        help="run on N simulated CUDA devices, and hide real GPUs",
    )
    group.addoption(
        "--sim-races",
        action="store_true",
        help="fail a test whose CUDA streams race (needs --sim-cuda)",
    )


# Conftest files and test modules ask for a GPU as they are imported, so no later hook will do.
@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    count, races = early_config.known_args_namespace.sim_cuda, early_config.known_args_namespace.sim_races
    if count is None:
        if races:
            raise pytest.UsageError("--sim-races works only on simulated devices: add `--sim-cuda 2`")
        return
    try:
        simcuda.install(count)
    except simcuda.SimulatorError as error:
        raise pytest.UsageError(f"--sim-cuda: {error}") from error
    if races:
        simcuda.track_races()
        early_config.pluginmanager.register(_FailOnRaces())


def pytest_report_header(config: pytest.Config) -> list[str]:
    count = config.getoption("sim_cuda")
    races = ", races between streams fail" if config.getoption("sim_races") else ""
    return [] if count is None else [f"offcheck: {count} simulated CUDA device(s), no real GPU{races}"]


class _FailOnRaces:
    @pytest.hookimpl(hookwrapper=True)
    def pytest_make_collect_report(self) -> Generator[None, Any, None]:
        """A race while a module is imported belongs to none of its tests."""
        report = (yield).get_result()
        if report.passed and (races := simcuda.take_races()):
            report.outcome, report.longrepr = "failed", _races.report(races)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        simcuda.reset_races()

    # This runs after unittest's outcome is known and before the report is made, so `xfail` applies.
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        races = simcuda.take_races()
        if not races:
            return
        if call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
            item.add_report_section(call.when, "races", _races.report(races))
            return
        try:
            pytest.fail(_races.report(races), pytrace=False)
        except pytest.fail.Exception:
            call.excinfo = pytest.ExceptionInfo.from_current()
