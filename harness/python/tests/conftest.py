import os
from pathlib import Path

import pytest
from offcheck import simcuda
from wire_client import Worker

# Before torch is imported. The tensors here are small, and on a busy machine its threads mostly spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def toy():
    """One worker on simulated devices for every test that needs no real library."""
    with Worker(Path(__file__).with_name("toy_adapter.py")) as worker:
        yield worker


@pytest.fixture
def tracking():
    simcuda.install(2)
    simcuda.track_races()
    simcuda.reset_races()
    yield
    simcuda.track_races(False)
