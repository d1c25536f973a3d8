"""Pays once, before the first fork, for what torch sets up on first use.

On a real GPU that includes the workspaces of cuBLAS, which would otherwise look like a leak. The
adapter is not called, so that a library that crashes does so in a fork, as a finding.
"""

from contextlib import suppress
from copy import deepcopy
from importlib import import_module

import torch
from torch import nn

from offcheck.networks.graph import build_graph
from offcheck.networks.modules import WIDTH, Conv1d, Embedding, Linear, Program, fold
from offcheck.networks.values import encode
from offcheck.networks.wrappers import wrap
from offcheck.worker.machine import Machine

_IMPORTED_ON_FIRST_USE = (
    "numpy.ctypeslib",
    "psutil",
    "offcheck.simcuda._host_reads",
    "offcheck.worker.ranks.team",
)


@torch.no_grad()
def warm_up(machine: Machine) -> None:
    for module in _IMPORTED_ON_FIRST_USE:
        with suppress(ImportError):
            import_module(module)
    for device in ["cpu", *(f"cuda:{index}" for index in range(machine.accelerators))]:
        for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
            layers = [Linear(WIDTH, WIDTH), Linear(WIDTH, WIDTH, bias=False), Conv1d(WIDTH, WIDTH, 1)]
            model = nn.Sequential(Embedding(WIDTH, WIDTH), *layers).to(device, dtype)
            for rows in (1, 2):
                encode(fold(model(torch.ones(rows, WIDTH, dtype=dtype, device=device))))
    wrapped = wrap(wrap(nn.Sequential(Linear(WIDTH, WIDTH)), "compiled"), "data-parallel")
    graph = deepcopy(build_graph("GraphModule", Program(), {"wrapped": wrapped}))
    graph(torch.ones(1, WIDTH))
    deepcopy(graph.to("meta"))
