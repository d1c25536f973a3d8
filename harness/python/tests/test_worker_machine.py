"""What the worker does for the sake of a real GPU. Simulated devices stand in for one."""

import pytest
import torch
from offcheck import simcuda
from offcheck.worker.machine import Cuda


@pytest.fixture
def gpu(monkeypatch):
    simcuda.install(2)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", True)
    return Cuda()


@pytest.mark.parametrize("waits", [True, False])
def test_waiting_lets_the_host_read_what_any_device_was_still_copying(gpu, tracking, waits):
    result = torch.empty(4, pin_memory=True)
    result.copy_(torch.ones(4, device="cuda:1"), non_blocking=True)
    if waits:
        gpu.wait()
    result.sum()
    assert bool(simcuda.take_races()) != waits


@pytest.mark.parametrize("pending", [0, 512])
def test_bytes_that_are_freed_but_await_a_stream_are_not_live(gpu, monkeypatch, pending):
    held, emptied = [pending], []

    def statistics(_):
        sizes = {"allocated_bytes": 64, "active_bytes": 64 + sum(held), "requested_bytes": 64 + sum(held)}
        return {name: {"all": {"current": size, "peak": 999}} for name, size in sizes.items()}

    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", statistics)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(held.clear()))
    assert gpu.counters() == [(64, 999)] * gpu.accelerators
    assert bool(emptied) == bool(pending)
