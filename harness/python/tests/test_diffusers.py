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
    worker.choose(style="pre_forward")
    worker.do("add-hook", module="layers.0", hook=2, shift=2, before=True)
    assert set(worker.do("read-state")["answer"]["state"]) == set(worker.places())
    worker.do("remove")
    assert worker.look()["hooked"] == {}
    assert worker.forward()["trace"]["hooks"] == [2, 1]
    worker.do("remove-hook", module="layers.0", hook=2)
    assert worker.output() == times(-2, plus=-4)


@pytest.mark.parametrize("to", ["cpu", "disk"])
def test_a_stream_prefetches_from_the_second_forward(worker, tmp_path, to):
    worker.start(model())
    worker.choose(use_stream=True, record_stream=True, low_cpu_mem_usage=True)
    offload(worker, tmp_path, to)
    first, second = (worker.forward()["memory"]["devices"][0]["peak"] for _ in range(2))
    assert first < 512 <= second
    assert worker.output() == times(-2, plus=-2)


def test_removal_takes_the_hooks_that_wait_for_a_first_forward(worker, tmp_path):
    worker.start(model())
    worker.choose(use_stream=True)
    offload(worker, tmp_path, "cpu")
    worker.do("remove")
    assert worker.look()["hooked"] == {}


def test_a_block_module_is_grouped_by_its_own_lists(worker, tmp_path):
    def peak(**options):
        worker.start(block({"inner": model()}, cls="Outer"))
        worker.choose(num_blocks_per_group=1, **options)
        offload(worker, tmp_path, "cpu", preload=["Outer"])
        return worker.forward()["memory"]["devices"][0]["peak"]

    assert peak(block_modules="all") < 512 <= peak()


@pytest.mark.parametrize("style", ["pre_forward", "initialize_hook", "stateful"])
def test_a_hook_of_each_style_runs_until_it_is_removed(worker, tmp_path, style):
    worker.start(model())
    offload(worker, tmp_path, "cpu")
    worker.choose(style=style)
    worker.do("add-hook", module="layers.0", hook=1, shift=2, before=True)
    assert worker.output() == worker.output() == times(-2, plus=-6)
    worker.choose(recurse=True)
    worker.do("remove-hook", module="layers.0", hook=1)
    assert worker.output() == times(-2, plus=-2)


def test_where_a_prefetched_block_module_rests_is_not_promised_once_it_is_skipped(worker, tmp_path):
    worker.start(block({"a": linear(scaling(2)), "b": linear(scaling(-1))}, cls="Root"))
    worker.choose(use_stream=True, block_modules="first")
    offload(worker, tmp_path, "cpu", preload=["Root"])
    worker.forward()
    worker.do("set-calls", module="", calls=[])
    assert worker.unpromised_forward()["clauses"] == ["bounded-memory.leak", "placement.parameters"]
