"""What keeps the host's rounding from accusing a library on a real GPU. The devices here are simulated."""

import pytest
import torch
from offcheck import simcuda
from offcheck.worker.real.arithmetic import OnAccelerator


@pytest.mark.parametrize(
    ("compute", "moves"),
    [
        (lambda x: x.exp() / 3, True),
        (lambda x: (x @ x.T).softmax(0), True),
        (lambda x: (x[0].div_(3), x)[1], True),
        (lambda x: torch.cat([x.clone(), x]).half(), False),
        (lambda x: x.long() + 1, False),
    ],
)
def test_arithmetic_of_the_host_is_done_on_the_accelerator_and_stays_on_the_host(compute, moves):
    simcuda.install(2)
    expected, before = compute(torch.ones(2, 2)), simcuda.allocations()
    with OnAccelerator("cuda:0") as mode:
        result = compute(torch.ones(2, 2))
    assert result.is_cpu and torch.equal(result, expected)
    assert mode.used == moves == (simcuda.allocations() > before)


def test_mixing_devices_still_raises():
    simcuda.install(2)
    with OnAccelerator("cuda:0"), pytest.raises(RuntimeError, match="same device"):
        torch.ones(2) + torch.ones(2, device="cuda:0")
