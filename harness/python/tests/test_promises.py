"""A library's own promises: how one that is broken is reported, and what accelerate's plans are held to."""

from contextlib import contextmanager, nullcontext

import pytest
from offcheck import promises
from offcheck.adapters.accelerate import plans
from offcheck.promises import BrokenPromise
from torch import nn
from wire_client import Worker, block, layout, linear, scaling

FORGETFUL = """
from accelerate import big_modeling, utils
from offcheck.adapters.accelerate import Accelerate

def dispatch_model(model, device_map, usual=big_modeling.dispatch_model, **options):
    usual(model, device_map, **options)
    if "disk" in device_map.values():
        del model.hf_device_map
    else:
        del model.forward.__wrapped__

big_modeling.dispatch_model = dispatch_model

class Forgetful(Accelerate):
    pass
"""


def test_what_is_documented_is_a_finding_and_what_is_usual_an_advisory(tmp_path):
    (tmp_path / "adapter.py").write_text(FORGETFUL)
    with Worker(tmp_path / "adapter.py") as worker:

        def dispatch(target):
            worker.start(block({"a": linear(scaling(2)), "b": linear(scaling(2))}))
            fields = {"main": "cuda:0", "force": False, "layout": layout(tmp_path)}
            return worker.send("dispatch", map={"a": "cuda:0", "b": target}, **fields)

        status = dispatch("disk")["acted"]["status"]
        assert (status["error"], status["origin"]) == ("BrokenPromise", "dispatch_model")
        assert "hf_device_map" in status["message"]
        outcome = dispatch("cpu")["acted"]
        reason, status = outcome["unusual"]
        assert "signature" in status["message"] and "not documented" in reason
        assert outcome["status"] == {"is": "done"}
        worker.do("remove")


def four_layers():
    """Of 400 bytes each."""
    model = nn.Sequential(*(nn.Linear(10, 10, bias=False) for _ in range(4)))
    return model, plans.Sizes(model, None, exact=False)


@contextmanager
def breaks(promise):
    promises.UNUSUAL.clear()
    with pytest.raises(BrokenPromise, match=promise) if promise else nullcontext():
        yield
        for _, error in promises.UNUSUAL:
            raise error


@pytest.mark.parametrize(
    ("targets", "room", "promise"),
    [
        ([0, 0, "cpu", "cpu"], 1200, None),
        ([0, 0, "cpu", "cpu"], 1199, "leave room"),
        ([0, 0, "cpu", "cpu"], 2400, "fill a device"),
        ([0, 0, 0, 0], 2400, "one key"),
    ],
)
def test_a_plan_leaves_room_and_wastes_none(targets, room, promise):
    device_map = {str(index): target for index, target in enumerate(targets)}
    with breaks(promise):
        plans.check_map(*four_layers(), device_map, {0: room, "cpu": 9000}, [], {})


@pytest.mark.parametrize(
    ("shares", "low_zero", "promise"),
    [
        ({0: 900, 1: 5000}, False, None),
        ({0: 0, 1: 5000}, True, None),
        ({0: 900, 1: 6000}, False, "raise no budget"),
        ({0: 700, 1: 5000}, False, "an even share"),
        ({0: 5000, 1: 5000}, False, "to their share"),
        ({0: 100, 1: 5000}, True, "only what the others"),
    ],
)
def test_a_balance_is_even(shares, low_zero, promise):
    with breaks(promise):
        plans.check_balance(four_layers()[1], {0: 5000, 1: 5000}, shares, low_zero)
