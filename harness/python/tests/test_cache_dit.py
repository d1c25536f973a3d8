"""The cache-dit adapter, on simulated devices."""

import pytest
from wire_client import Worker, block, layout, linear, numbers, scaling, times

OFFLOADED, LOADED, PLAIN = ("cpu", "cpu"), ("cuda:0", "cpu"), ("cpu", "resident")


@pytest.fixture(scope="module")
def worker():
    with Worker("cache-dit") as worker:
        yield worker


def model(**program):
    return block({"a": linear(scaling(2)), "b": block({"c": linear(scaling(-1))}, cls="Part")}, **program)


def take(worker, op, options, **fields):
    """Takes a step with these options, and returns the clauses that it does not promise."""
    worker.choose(**options)
    outcome = worker.send(op, **fields)["acted"]
    assert outcome["status"] == {"is": "done"}, outcome
    return {clause for mark in outcome.get("unpromised", ()) for clause in mark["clauses"]}


def offload(worker, folder, preload=(), **options):
    fields = dict(module="", to="cpu", device="cuda:0", layout=layout(folder, preload=preload))
    return take(worker, "offload", options, **fields)


@pytest.mark.parametrize("removal", [{}, {"via": "handle"}, {"via": "handle", "offload": False}])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"preload": ["Part"]},
        {"via": "layerwise_cpu_offload", "select": "module_filter", "mode": "eval"},
        {"source": "pipeline", "select": "module_names", "output_device": "cpu"},
        {"source": "block-adapter", "onload_device": "default"},
    ],
)
def test_each_route_offloads_all_and_is_removed(worker, tmp_path, options, removal):
    worker.start(model())
    assert offload(worker, tmp_path, **options) == set()
    assert 256 <= worker.forward()["memory"]["devices"][0]["peak"] < 512
    assert worker.output() == times(-2)
    assert set(worker.places().values()) == {OFFLOADED}
    take(worker, "remove", removal)
    assert set(worker.places().values()) == {PLAIN}
    assert worker.look()["hooked"] == {}


def test_a_persistent_target_is_read_from_its_copy_on_the_host(worker, tmp_path):
    worker.start(model())
    # With any other clause, the case would end before its first forward.
    assert offload(worker, tmp_path, persistent_buckets=1) == {"bounded-memory.peak"}
    assert worker.places() == {"a.weight": LOADED, "b.c.weight": OFFLOADED}
    seen = worker.look()["tensors"]["a.weight"]
    assert numbers(seen["value"]) == numbers(seen["loaded"]) == numbers(scaling(2)["value"])


@pytest.mark.parametrize(("calls", "place"), [(["a", "b"], OFFLOADED), (["b", "a"], LOADED)])
def test_a_target_that_is_called_out_of_turn_may_stay_loaded(worker, tmp_path, calls, place):
    worker.start(model(calls=calls))
    assert "placement.parameters" not in offload(worker, tmp_path, async_transfer=True)
    assert worker.output() == times(-2)
    assert worker.places() == {"a.weight": OFFLOADED, "b.c.weight": place}


def test_a_small_prefetch_budget_keeps_the_promise_of_the_peak(worker, tmp_path):
    for budget, promised in ((300, True), ("1GiB", False)):
        worker.start(model())
        unpromised = offload(worker, tmp_path, async_transfer=True, max_inflight_prefetch_bytes=budget)
        assert ("bounded-memory.peak" not in unpromised) == promised
