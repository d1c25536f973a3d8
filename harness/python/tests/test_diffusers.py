"""The diffusers adapter, on simulated devices."""

import pytest
from wire_client import Worker, block, layout, linear, module, scaling, tensor, times, value


@pytest.fixture(scope="module")
def worker():
    with Worker("diffusers") as worker:
        yield worker


def model():
    layers = module("module-list", children={"0": linear(scaling(2)), "1": linear(scaling(-1))})
    return block({"layers": layers}, {"shift": (tensor(value([1])), "parameter", True)}, cls="Root")


def offload(worker, folder, to, **options):
    worker.do("offload", module="", to=to, device="cuda:0", layout=layout(folder, **options))


@pytest.mark.parametrize("to", ["cpu", "disk"])
@pytest.mark.parametrize(("preload", "peak"), [([], 256), (["Root"], 512)])
def test_values_are_read_from_their_group(worker, tmp_path, to, preload, peak):
    worker.start(model())
    values = {name: seen["value"] for name, seen in worker.look()["tensors"].items()}
    offload(worker, tmp_path, to, preload=preload)
    assert worker.output() == times(-2, plus=-2)
    assert peak <= worker.forward()["memory"]["devices"][0]["peak"] < peak + 256
    tensors = worker.look()["tensors"]
    assert {name: seen["value"] for name, seen in tensors.items()} == values
    assert {(seen["rest"], seen.get("loaded")) for seen in tensors.values()} == {(to, None)}


def test_removal_keeps_the_users_hooks_and_leaves_no_other(worker, tmp_path):
    worker.start(model())
    worker.do("add-hook", module="layers.0", hook=1, shift=1, before=True)
    offload(worker, tmp_path, "cpu")
    worker.do("add-hook", module="layers.0", hook=2, shift=2, before=True)
    assert set(worker.do("read-state")["answer"]["state"]) == set(worker.places())
    worker.do("remove")
    assert worker.look()["hooked"] == {}
    assert worker.forward()["trace"]["hooks"] == [2, 1]
    worker.do("remove-hook", module="layers.0", hook=2)
    assert worker.output() == times(-2, plus=-4)
