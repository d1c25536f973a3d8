"""The compressed-tensors adapter, on simulated devices."""

import pytest
from wire_client import Worker, block, layout, linear, scaling, tensor, times, tree, value


@pytest.fixture(scope="module")
def worker():
    with Worker("compressed-tensors") as worker:
        yield worker


def model():
    return block({"a": linear(scaling(2)), "inner": block({"b": linear(scaling(-1))}, cls="Inner")})


def offload(worker, folder, to, device="cuda:0", **options):
    return worker.act("offload", module="", to=to, device=device, layout=layout(folder, **options))["status"]


@pytest.mark.parametrize(("to", "slot"), [("cpu", "cpu"), ("disk", None)])
def test_surgery_reaches_the_store_and_the_forward(worker, tmp_path, to, slot):
    worker.start(model())
    offload(worker, tmp_path, to)
    worker.do("update", tensor="a.weight", value=scaling(1)["value"])
    worker.do("replace", tensor="inner.b.weight", new=scaling(2))
    worker.do("add-tensor", tensor="a.more", role="buffer", folded=True, new=tensor(value([3])))
    worker.do("add-module", module="inner.c", tree=tree(block({"d": linear(scaling(2))})))
    assert worker.places() == dict.fromkeys(
        ["a.weight", "a.more", "inner.b.weight", "inner.c.d.weight"], (slot, to)
    )
    assert worker.look()["tensors"]["a.weight"]["value"] == scaling(1)["value"]
    assert worker.output() == times(4, plus=12)
    worker.do("delete-tensor", tensor="a.more")
    worker.do("delete-module", module="inner.c")
    worker.do("remove")
    assert worker.output() == times(2)
    assert worker.look()["hooked"] == {}


def test_only_staging_brings_the_disk_back_by_default(worker, tmp_path):
    worker.start(model())
    offload(worker, tmp_path, "disk")
    worker.choose(onload_tensors=False)
    assert worker.unpromised("remove")["clauses"] == ["clean-removal.plain"]
    worker.start(model())
    offload(worker, tmp_path, "disk")
    worker.choose(onload_tensors=False, stage="pinned")
    worker.do("remove")
    assert worker.output() == times(-2)


def test_a_folder_is_given_once_the_library_asks_for_one(worker, tmp_path):
    worker.start(model())
    worker.choose(omit_folder=True)
    worker.do("dispatch", map={"a": "cpu", "inner": "disk"}, main="cpu", force=False, layout=layout(tmp_path))
    assert len(list(tmp_path.glob("*/*.safetensors"))) == 1
    assert worker.output() == times(-2)


def test_a_users_subclass_is_tested_as_its_parent_is(worker, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(
        "from offcheck.adapters.compressed_tensors import CompressedTensors\n"
        "class Mine(CompressedTensors):\n"
        "    def offload(self, *arguments): super().offload(*arguments)"
    )
    built_in = worker.greeting["hello"]
    with Worker(file, devices="cpu") as other:
        mine = other.greeting["hello"]
        assert other.ask("real", offer={})["real"]["offer"]["generated"]
    assert "load" in mine["operations"] and "view-tie" in mine["accepts"]
    for key in ("operations", "claims", "advisories", "rejects", "declines"):
        assert mine[key] == built_in[key]
    # What the parent does not promise of a step says nothing about a method that replaces it.
    assert mine["seldom"] == [shape for shape in built_in["seldom"] if "offload" not in shape]
    # Its own method need not work in several processes.
    assert [*mine["accepts"], "ranks"] == built_in["accepts"]
    assert {option["operation"] for option in mine["options"] if option["stored_only"]} == {"offload"}


def test_looking_inside_a_scope_loads_nothing(worker, tmp_path):
    worker.start(model())
    offload(worker, tmp_path, "disk")
    worker.do("keep-loaded")
    worker.look()
    assert "loaded" not in worker.look()["tensors"]["a.weight"]
    assert worker.forward()["memory"]["devices"][0]["live"] == 512
    assert worker.look()["tensors"]["a.weight"]["loaded"] == scaling(2)["value"]
    assert worker.do("exit-scope", error=True)["memory"]["devices"][0]["live"] == 0
    worker.do("load-module", module="a")
    assert "bounded-memory.host" in worker.unpromised_forward()["clauses"]


def test_the_cpu_is_a_store_only_when_asked_to_be(worker, tmp_path):
    worker.start(model())
    worker.do("dispatch", map={"a": "cpu", "inner": "disk"}, main="cpu", force=False, layout=layout(tmp_path))
    assert worker.places() == {"a.weight": ("cpu", "resident"), "inner.b.weight": (None, "disk")}
    assert worker.do("infer-map")["answer"] == {"map": {"a": "cpu", "inner.b": "disk"}}
    worker.start(model())
    offload(worker, tmp_path, "cpu", device="cpu")
    assert set(worker.places().values()) == {("cpu", "cpu")}


@pytest.mark.parametrize("to", ["cpu", "disk"])
def test_conversion_goes_both_ways(worker, tmp_path, to):
    worker.start(model())
    offload(worker, tmp_path, to, device="cuda:1")
    for hook in ("_old_forward", "_original_forward_func"):
        worker.do("convert")
        assert hook in worker.look()["hooked"]["a"]
        assert {rest for _, rest in worker.places().values()} == {to}
        if hook == "_old_forward":
            assert "`to_accelerate` is for saving" in worker.unpromised_forward()["reason"]
    assert worker.output() == times(-2)
    assert worker.do("usable-device", module="a")["answer"] == {"device": "cuda:1"}


def test_a_preload_layout_comes_in_through_accelerate(worker, tmp_path):
    worker.start(model())
    assert offload(worker, tmp_path, "disk", preload=["Inner"]) == {"is": "done"}
    assert list(tmp_path.glob("*/index.json"))
    assert worker.output() == times(-2)


def test_planning_leaves_the_model_alone(worker):
    worker.start(model())
    outcome = worker.do("plan", budgets={"cuda:0": 300, "cuda:1": 300}, no_split=[])
    assert outcome["answer"] == {"map": {"a": "cuda:0", "inner.b": "cuda:1"}}
    assert [usage["live"] for usage in outcome["memory"]["devices"]] == [0] * 4
    assert worker.act("plan", budgets={"cuda:0": 10}, no_split=[])["status"]["is"] == "declined"


@pytest.mark.parametrize("via", [None, "register_forward_pre_hook", "unwrap_offload_forward"])
def test_hooks_of_each_style_run_in_order_and_come_off(worker, via):
    worker.start(model())
    for number in (1, 2):
        if via:
            worker.choose(via=via)
        worker.do("add-hook", module="a", hook=number, shift=number, before=True)
    assert worker.forward()["trace"]["hooks"] == [2, 1]
    assert worker.look()["hooked"] == {}
    for number in (1, 2):
        worker.do("remove-hook", module="a", hook=number)
    assert worker.output() == times(-2)


def test_a_module_that_a_planned_map_leaves_out_runs_with_its_block(worker, tmp_path):
    worker.start(model())
    places = {"a": "cuda:0", "inner.b": "cuda:1"}
    worker.do("dispatch", map=places, main="cuda:0", force=False, layout=layout(tmp_path))
    assert worker.do("usable-device", module="inner")["answer"] == {"device": "cuda:1"}
    assert worker.do("usable-device", module="")["answer"] == {"device": "cuda:0"}


def test_the_device_of_a_module_with_only_a_buffer_is_promised_once_it_is_offloaded(worker, tmp_path):
    worker.start(model())
    worker.do("add-tensor", tensor="inner.more", role="buffer", folded=True, new=tensor(value([3])))
    assert worker.unpromised("usable-device", module="inner")["clauses"] == ["placement.answers"]
    offload(worker, tmp_path, "cpu")
    assert "unpromised" not in worker.act("usable-device", module="inner")


def test_asking_for_a_device_in_a_scope_loads_nothing(worker, tmp_path):
    worker.start(model())
    worker.do("add-tensor", tensor="inner.more", role="buffer", folded=True, new=tensor(value([3])))
    offload(worker, tmp_path, "cpu")
    loaded = worker.do("load-module", module="a")["memory"]["devices"][0]["live"]
    assert worker.do("usable-device", module="inner")["memory"]["devices"][0]["live"] == loaded


def test_a_module_that_dispatch_model_has_passed_over_promises_nothing_for_a_new_tensor(worker, tmp_path):
    new = {"role": "buffer", "folded": True, "new": tensor(value([3]))}
    worker.start(model())
    worker.choose(via="dispatch_model")
    worker.do("dispatch", map={"": "cuda:0"}, main="cuda:0", force=True, layout=layout(tmp_path))
    assert "unpromised" not in worker.act("add-tensor", tensor="a.more", **new)
    assert "gives no device" in worker.unpromised("add-tensor", tensor="more", **new)["reason"]
