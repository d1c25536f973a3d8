"""What a maintainer would write without offcheck: random trees and maps against a plain copy.

Prints, as JSON, its CPU seconds, those inside accelerate, and each case's modules and map.
"""

import copy
import json
import logging
import tempfile
import time
from typing import Any

import torch
from accelerate import dispatch_model
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

torch.set_num_threads(1)
logging.disable(logging.CRITICAL)
trees: st.SearchStrategy[Any] = st.recursive(
    st.sampled_from(["linear", "norm"]), lambda tree: st.lists(tree, min_size=2, max_size=4), max_leaves=12
)
cases: list[dict[str, Any]] = []


def build(tree: str | list[Any]) -> nn.Module:
    if isinstance(tree, list):
        return nn.Sequential(*map(build, tree))
    return nn.Linear(4, 4) if tree == "linear" else nn.LayerNorm(4)


@settings(
    max_examples=300, deadline=None, database=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
@given(st.lists(trees, min_size=2, max_size=4), st.data())
def offloaded_forward_is_unchanged(tree: list[Any], data: st.DataObject) -> None:
    model = build(tree)
    plain = copy.deepcopy(model)
    targets = ["cpu", *(data.draw(st.sampled_from(["cpu", "disk"])) for _ in tree[1:])]
    device_map = {str(index): target for index, target in enumerate(targets)}
    x = torch.randn(2, 4)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        start = time.process_time()
        dispatch_model(model, device_map, offload_dir=folder)
        outputs = [model(x) for _ in range(3)]
        seconds = time.process_time() - start
        assert torch.equal(outputs[-1], plain(x))
    modules = {path: isinstance(module, nn.Sequential) for path, module in plain.named_modules()}
    cases.append({"is_sequential": modules, "map": device_map, "library_seconds": seconds})


if __name__ == "__main__":
    # The first hooked forward imports torch._dynamo, which is start-up and no part of a case.
    with tempfile.TemporaryDirectory() as warm_up:
        dispatch_model(build(["linear"] * 2), {"0": "cpu", "1": "disk"}, offload_dir=warm_up)(
            torch.ones(2, 4)
        )
    started = time.process_time()
    offloaded_forward_is_unchanged()
    print(json.dumps({"seconds": time.process_time() - started, "cases": cases}))
