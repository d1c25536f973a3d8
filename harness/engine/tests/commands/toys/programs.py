"""Programs with the habits of real ones. The first argument names one."""

import getpass
import multiprocessing
import os
import subprocess
import sys
import time

import accelerate
import torch
from torch import nn


def placed():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    return accelerate.dispatch_model(model, {"": "cpu"})


def run(model):
    return model(torch.ones(1, 4))


def loses():
    model = placed()
    model[1].weight.data.mul_(2)
    run(model)


def loses_unseen():
    placed()[1].bias.data.add_(1)


def assigns():
    model = placed()
    model[1].bias = nn.Parameter(torch.zeros(4))
    run(model)


def reads():
    torch.save(placed()[1].weight.abs().max().item(), os.path.join(sys.argv[2], "largest.pt"))


def crashes_before_it_writes():
    model = placed()
    for layer in model:
        doubled = layer.weight.to("cpu") * 2
        layer.weight = nn.Parameter(doubled)


def moves():
    torch.save(run(nn.Sequential(placed().to("cpu")).cpu()), os.path.join(sys.argv[2], "output.pt"))


def writes():
    try:
        with open("mine.txt", "w") as file:
            file.write("theirs")
    except OSError:
        run(placed())


def writes_natively():
    torch.save(run(placed()), "mine.txt")


def writes_in_a_shell():
    subprocess.run("echo theirs > mine.txt", shell=True, check=False)
    run(placed())


def writes_to_memory():
    with multiprocessing.Lock():
        torch.save(run(placed()), "/dev/shm/offcheck-mine.txt")


def removes():
    os.remove("mine.txt")


def changes_the_mode():
    os.chmod("mine.txt", 0)


def fails():
    raise ValueError("plainly")


def wavers():
    placed()(torch.tensor([[*map(float, os.urandom(4))]]))


def hangs():
    time.sleep(600)


def asks():
    input("Go on? ")


def asks_at_the_terminal():
    getpass.getpass()


def starts_a_shell():
    subprocess.run(["bash", "-c", "true"], check=True)
    run(placed())


def loads_nothing():
    pass


def test_holds():
    assert run(placed()).shape == (1, 4)


def test_fails_anyway():
    raise AssertionError


def test_loses():
    model = placed()
    before = run(model)
    nn.init.zeros_(model[1].weight)
    assert not run(model).equal(before)


def test_reads(tmp_path):
    assert placed()[1].weight.sum().item() != 0


if __name__ == "__main__":
    globals()[sys.argv[1]]()
