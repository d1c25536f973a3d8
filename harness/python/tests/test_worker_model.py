"""The model that the worker builds: its forward, its bytes and its memory, on simulated devices."""

from pathlib import Path

import pytest
from wire_client import Worker, X, block, linear, module, numbers, scaling, tensor, times, value

DEVICES = ["cpu", "cuda:1"]
# Row r has -2 in column r and 1 in the next, so a transposed weight gives another result.
BAND = [-2 * (column == row) + (column == (row + 1) % 8) for row in range(8) for column in range(8)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "shape", "expected"),
    [
        ("linear", [8, 8], [2, 1, 0, 12, 11, 10, 1, 3]),
        ("conv1d", [8, 8, 1], [2, 1, 0, 12, 11, 10, 1, 3]),
        # X picks each of the rows 0 to 6, and row 4 again.
        ("embedding", [8, 8], [11, 12, 12, 12, 10, 0, 12, 1]),
    ],
)
def test_each_layer_computes_what_the_protocol_says(toy, device, kind, shape, expected):
    bias = {} if kind == "embedding" else {"bias": tensor(value([1] * 8))}
    toy.start(module(kind, {"weight": tensor(value(BAND, shape), contiguous=False), **bias}), device)
    assert toy.forward(device)["answer"] == {
        "output": {"value": value(expected, [1, 8]), "container": "tensor"}
    }


def test_a_negative_multiple_of_the_modulus_gives_positive_zero(toy):
    toy.start(linear(scaling(-1), {"bias": tensor(value([-1] * 8))}))
    assert toy.forward()["answer"]["output"]["value"] == value([12, 11, 10, 9, 8, 7, 6, 0], [1, 8])


@pytest.mark.parametrize("device", DEVICES)
def test_folds_and_reads_are_added(toy, device):
    slots = {
        # 1 - 4 + 6 + 2 + 0 - 3 = 2, in row-major order whatever the strides.
        "matrix": (tensor(value([1, -2, 2, 2, 0, -1], [2, 3], "int8"), contiguous=False), "buffer", True),
        "scalar": (tensor(value([-1], [], "f64")), "parameter", True),
        "empty": (tensor(value([], [0, 3])), "non-persistent", True),
        "absent": (None, "parameter", True),
        "cargo": (tensor(value([0.5])), "parameter", False),
    }
    child = linear(scaling(2), {"extra": tensor(value([0, 2]))})
    toy.start(block({"child": child}, slots, calls=[], reads=["child.extra", "gone.weight"]), device)
    assert toy.output(device=device) == times(1, plus=2 - 1 + 4)


def test_blocks_call_as_their_program_says(toy):
    shared = linear(scaling(2), io="dict", keyword=True)
    inner = module("module-dict", children={"k": shared})
    children = {
        "list": module("module-list", children={"0": inner, "1": linear(scaling(1))}),
        "sequence": module(
            "sequential", children={"0": linear(scaling(1), io="tuple"), "1": linear(scaling(2))}
        ),
        "parameters": module("parameter-list", {"0": tensor(value([1]))}),
        "again": shared,
        "none": None,
        "uncalled": linear(scaling(0)),
    }
    calls = ["again", "none", "missing", "parameters", "sequence", "list"]
    toy.start(block(children, calls=calls, residual=True, io="namedtuple"))
    outcome = toy.forward()
    assert numbers(outcome["answer"]["output"]["value"]) == times(3 * 3 * 3 * 2)
    assert outcome["answer"]["output"]["container"] == "namedtuple"
    seen = [(call["module"], call["container"]) for call in outcome["trace"]["calls"]]
    assert seen == [(0, "namedtuple"), (3, "dict"), (6, "tensor"), (7, "tuple"), (3, "dict"), (4, "tensor")]
    tensors = toy.look()["tensors"]
    assert tensors["again.weight"]["storage"] == tensors["list.0.k.weight"]["storage"]
    assert toy.look()["hooked"] == {}


@pytest.mark.parametrize("join", ["positional", "keyword", "nested"])
def test_graphs_and_wrappers_survive_a_copy(toy, join):
    compiled = module("compiled", children={"_orig_mod": linear(scaling(2))})
    layers = module("module-list", children={"0": module("data-parallel", children={"module": compiled})})
    children = {"uncalled": linear(scaling(0)), "layers": layers, "last": linear(scaling(1), keyword=True)}
    toy.start(module("graph", children=children, calls=["layers", "last"], join=join), "cuda:0")
    toy.do("copy", model=1, **{"from": 0})
    for model in (0, 1):
        outcome = toy.forward("cuda:0", model=model)
        assert numbers(outcome["answer"]["output"]["value"]) == times(6)
        assert [call["module"] for call in outcome["trace"]["calls"]] == [5, 6]
        assert (
            outcome["trace"]["functions"]
            == [dict.fromkeys(["given", "received", "after"], ["cuda:0"] * 2)] * 2
        )
        assert list(toy.look(model)["tensors"]) == [
            "uncalled.weight",
            "layers.0.module._orig_mod.weight",
            "last.weight",
        ]
        assert toy.look(model)["hooked"] == {}
    assert toy.act("delete-module", module="last")["status"]["is"] == "declined"


# Each has a signalling NaN or an extreme, and a negative zero where there is one.
PATTERNS = {
    "f32": "0100807f" "00000080" "01000000",
    "f16": "017c" "0080" "0100",
    "bf16": "817f" "0080" "0100",
    "f64": "010000000000f07f" "0000000000000080" "0100000000000000",
    "fp8": "ff" "80" "01",
    "int64": "ffffffffffffff7f" "0000000000000080" "0100000000000000",
    "int8": "7f" "80" "01",
    "bool": "01" "00" "00",
}  # fmt: skip


@pytest.mark.parametrize("device", DEVICES)
def test_bytes_come_back_exactly(toy, device):
    slots = {}
    for dtype, data in PATTERNS.items():
        for name, shape, text in [
            ("", [2, 3], data * 2),
            ("0", [], data[: len(data) // 3]),
            ("e", [0, 2], ""),
        ]:
            for contiguous in (True, False):
                spec = tensor({"dtype": dtype, "shape": shape, "bytes": text}, contiguous=contiguous)
                slots[f"{dtype}_{name}_{contiguous}"] = spec
    toy.start(block({}, slots), device)
    tensors = toy.look()["tensors"]
    assert {name: seen["value"] for name, seen in tensors.items()} == {
        n: s["value"] for n, s in slots.items()
    }
    assert {seen["device"] for seen in tensors.values()} == {device}
    assert tensors["f32_e_True"]["storage"] is None
    assert toy.do("is-offloaded", module="fp8__False")["answer"] == {"flag": True}
    assert all("value" not in seen for seen in toy.look(values=False)["tensors"].values())


def test_the_worker_keeps_nothing_alive(toy):
    def live(memory):
        return [usage["live"] for usage in (*memory["devices"], memory["host"])]

    weight = scaling(2, requires_grad=True)
    assert live(toy.start(block({"a": linear(weight), "b": linear(weight)}), "cuda:1")["memory"]) == [
        0,
        256,
        0,
    ]
    toy.look()
    assert live(toy.forward("cuda:1")["memory"]) == [0, 256, 0]
    assert live(toy.forward("cuda:1", fault={"kind": "forward", "at": 2})["memory"]) == [0, 256, 0]
    assert live(toy.do("remove")["memory"]) == [0, 0, 256]
    assert live(toy.ask("end")["ended"]["memory"]) == [0, 0, 0]


def test_each_counted_fault_point_fires_and_no_other(toy):
    toy.start(block({"a": linear(scaling(2))}), "cuda:0")
    points = toy.forward("cuda:0")["points"]
    assert points["forwards"] == 2
    kinds = [("forward", "forwards", "InjectedFault"), ("out-of-memory", "allocations", "OutOfMemoryError")]
    for kind, counter, error in kinds:
        last = toy.forward("cuda:0", fault={"kind": kind, "at": points[counter] - 1})
        assert (last["fired"], last["status"]["error"]) == (True, error)
        beyond = toy.forward("cuda:0", fault={"kind": kind, "at": points[counter]})
        assert (beyond["fired"], beyond["status"]) == (False, {"is": "done"})


def test_a_meta_weight_raises(toy):
    toy.start(linear(scaling(1, meta=True)))
    assert toy.forward()["status"]["message"] == "`weight` is on meta, but the module's input is on cpu"


def test_a_transaction_commits_the_edited_value(toy):
    toy.start(block({"a": linear(scaling(1, requires_grad=True))}))
    assert toy.do("checkout", txn=4, tensor="a.weight")["answer"] == {"value": scaling(1)["value"]}
    toy.do("edit", txn=4, value=scaling(2)["value"])
    assert toy.output() == X
    assert toy.act("commit", txn=4, value=value([1]))["status"]["refusal"] == "wrong-shape"
    toy.do("commit", txn=4, value=None)
    assert toy.output() == times(2)


def test_a_scope_is_left_by_the_callers_error(toy):
    toy.start(linear(scaling(1)))
    for error, left in [(False, {}), (True, {"": "_forward_pre_hooks"})]:
        toy.do("keep-loaded")
        toy.do("exit-scope", error=error)
        assert toy.look()["hooked"] == left


def test_a_look_is_unchanged_only_if_it_repeats_the_last_of_its_case():
    with Worker(Path(__file__).with_name("toy_adapter.py"), "cpu", env={"OFFCHECK_BRIEF": "1"}) as worker:
        kinds = []
        for _ in range(2):
            worker.start(linear(scaling(2)))
            kinds += [next(iter(worker.ask("look", values=values))) for values in (True, True, False, True)]
    assert kinds == ["looked", "unchanged", "looked", "looked"] * 2
