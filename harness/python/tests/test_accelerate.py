"""The accelerate adapter, on simulated devices."""

import pytest
from safetensors.numpy import load_file
from wire_client import Worker, block, layout, linear, numbers, scaling, tensor, times, value


@pytest.fixture(scope="module")
def worker():
    with Worker("accelerate") as worker:
        yield worker


def model(**flags):
    buffer = (tensor(value([1])), "buffer", True)
    inner = block({"b": linear(scaling(2, **flags), {"count": buffer})}, cls="Inner")
    return block({"a": linear(scaling(2, **flags)), "inner": inner, "c": linear(scaling(-1, **flags))})


OUTPUT = times(-4, plus=-2)
MAP = {"a": "cuda:0", "inner": "disk", "c": "cpu"}
PLACES = {
    "a.weight": ("cuda:0", "resident"),
    "inner.b.weight": (None, "disk"),
    "inner.b.count": ("cuda:0", "resident"),
    "c.weight": (None, "cpu"),
}


def dispatch(worker, folder, device_map=MAP, **options):
    return worker.do("dispatch", map=device_map, main="cuda:0", force=False, layout=layout(folder, **options))


def test_dispatch_forward_copy_and_removal(worker, tmp_path):
    worker.start(model())
    values = {name: seen["value"] for name, seen in worker.look()["tensors"].items()}
    memory = dispatch(worker, tmp_path)["memory"]
    assert [usage["live"] for usage in memory["devices"]] == [260, 0, 0, 0]
    assert worker.places() == PLACES
    assert {name: seen["value"] for name, seen in worker.look()["tensors"].items()} == values
    assert worker.output() == OUTPUT
    worker.do("copy", model=1, **{"from": 0})
    assert worker.output(model=1) == OUTPUT
    assert set(worker.look()["hooked"]) == {"", "a", "inner", "inner.b", "c"}
    worker.do("remove")
    assert set(worker.places().values()) == {("cpu", "resident")}
    assert worker.look()["hooked"] == {}
    memory = worker.ask("end")["ended"]["memory"]
    assert [usage["live"] for usage in (*memory["devices"], memory["host"])] == [0] * 5


def test_values_are_found_under_ancestors_and_in_chains(worker, tmp_path):
    worker.start(model())
    dispatch(worker, tmp_path, buffers=True, preload=["Inner"])
    worker.do("add-hook", module="c", hook=7, shift=3, before=False)
    assert worker.places() == PLACES | {"inner.b.count": (None, "disk")}
    assert numbers(worker.look()["tensors"]["inner.b.count"]["value"]) == [1]
    assert worker.output() == times(-4, plus=-5)
    assert worker.unpromised("is-offloaded", module="inner.b")["clauses"] == ["placement.answers"]


def test_a_shared_module_is_found_by_each_name_in_the_store_that_a_hook_makes(worker, tmp_path):
    shared = linear(scaling(2))
    worker.start(block({"b": shared, "a": shared}, cls="Inner"))
    action = {"op": "offload", "module": "", "to": "cpu", "device": "cpu"}
    action["layout"] = layout(tmp_path, preload=["Inner"])
    worker.ask("act", model=0, action=action, options={"own_store": True, "via": "by-hand"})
    assert worker.places() == {"b.weight": (None, "cpu"), "a.weight": (None, "cpu")}
    assert worker.output() == times(4)


def test_a_root_that_loads_its_subtree_is_read_by_module(worker, tmp_path):
    worker.start(block({"a": linear(scaling(2))}, cls="Inner"))
    whole = worker.look()["tensors"]["a.weight"]["value"]
    action = {"op": "dispatch", "map": {"": "disk"}, "main": "cpu", "force": False}
    action["layout"] = layout(tmp_path, preload=["Inner"])
    worker.ask("act", model=0, action=action, options={"written": "safetensors"})
    read = worker.ask("act", model=0, action={"op": "read-state"}, options={"by_module": "to-cpu"})
    assert read["acted"]["answer"]["state"]["a.weight"] == whole


def test_a_scope_shows_the_loaded_copy(worker, tmp_path):
    worker.start(model())
    dispatch(worker, tmp_path)
    assert worker.do("is-offloaded", module="c")["answer"] == {"flag": True}
    worker.do("load-module", module="c")
    seen = worker.look()["tensors"]["c.weight"]
    assert (seen["device"], seen["rest"], seen["loaded"]) == ("cuda:0", "cpu", scaling(-1)["value"])
    worker.do("exit-scope", error=True)
    assert worker.places() == PLACES


def test_what_is_saved_loads_again(worker, tmp_path):
    worker.start(model())
    dispatch(worker, tmp_path)
    assert set(worker.do("read-state")["answer"]["state"]) == set(PLACES)
    worker.do("save", folder=str(tmp_path), shard_bytes=None)
    checkpoint = tmp_path / "model.safetensors"
    assert set(load_file(checkpoint)) == set(PLACES)
    worker.start(model(meta=True))
    assert worker.places()["a.weight"] == (None, "nowhere")
    worker.do("load", checkpoint=str(checkpoint), map=MAP, main="cuda:0", dtype=None, layout=layout(tmp_path))
    assert worker.places() == PLACES
    assert worker.output() == OUTPUT
    assert "stays meta" in worker.unpromised("remove")["reason"]


def test_maps_are_planned_and_checked(worker):
    worker.start(model())
    assert worker.do("plan", budgets={"cuda:1": 9999}, no_split=[])["answer"] == {"map": {"": "cuda:1"}}
    status = worker.act("check-map", map={"a": "cpu"})["status"]
    assert (status["error"], status["origin"]) == ("ValueError", "utils.modeling.check_device_map")


def test_only_promised_wrappers_are_taken_out(worker, tmp_path):
    worker.start(model())
    dispatch(worker, tmp_path)
    for path, style in [("inner", "data-parallel"), ("", "data-parallel"), ("", "compiled")]:
        worker.do("wrap", module=path, style=style, id=9)
    assert worker.places()["_orig_mod.module.inner.module.b.weight"] == (None, "disk")
    worker.do("unwrap")
    assert worker.places() == PLACES
    worker.do("wrap", module="a", style="compiled", id=9)
    assert "compiled wrapper" in worker.unpromised("unwrap")["reason"]


def test_a_tie_within_a_module_shows_as_a_parameter_that_is_not_meta(worker, tmp_path):
    weight = scaling(2)
    worker.start(block({"a": linear(weight, {"again": weight})}))
    worker.do("offload", module="", to="cpu", device="cuda:0", layout=layout(tmp_path))
    assert worker.places() == {"a.weight": (None, "cpu"), "a.again": ("cpu", "cpu")}


def test_a_lost_file_is_an_error_of_that_tensor_alone(worker, tmp_path):
    worker.start(model())
    dispatch(worker, tmp_path)
    next(tmp_path.glob("*/inner.b.weight.dat")).unlink()
    errors = {name: seen["error"] for name, seen in worker.look()["tensors"].items() if "error" in seen}
    assert list(errors) == ["inner.b.weight"]
    assert errors["inner.b.weight"].startswith("FileNotFoundError")
