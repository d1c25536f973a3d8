"""`pytest --sim-cuda N` runs a test suite on N simulated CUDA devices. Without the flag it does nothing."""

import pytest

from offcheck import simcuda


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("offcheck").addoption(
        "--sim-cuda",
        type=int,
        metavar="N",
        help="run on N simulated CUDA devices, and hide real GPUs",
    )


# Conftest files and test modules ask for a GPU as they are imported, so no later hook will do.
@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    count = early_config.known_args_namespace.sim_cuda
    if count is None:
        return
    try:
        simcuda.install(count)
    except simcuda.SimulatorError as error:
        raise pytest.UsageError(f"--sim-cuda: {error}") from error


def pytest_report_header(config: pytest.Config) -> list[str]:
    count = config.getoption("sim_cuda")
    return [] if count is None else [f"offcheck: {count} simulated CUDA device(s), no real GPU"]
