"""Each check of what a library says or usually does passes on the library, and fails once that is broken."""

import pytest
import torch
from accelerate import big_modeling, hooks
from accelerate.utils import modeling
from compressed_tensors import offload as ct
from compressed_tensors.offload.module import stage_module_offload
from offcheck import promises
from offcheck.adapters.accelerate import aligning, plans
from offcheck.adapters.accelerate import habits as accelerate_habits
from offcheck.adapters.compressed_tensors import habits as ct_habits
from offcheck.contract import UNPROMISED
from offcheck.promises import BrokenPromise
from torch import nn

CPU = torch.device("cpu")


def broken(check, *arguments):
    """The promise that a check finds broken, if any."""
    try:
        check(*arguments)
        return next((str(error) for _, error in promises.UNUSUAL), None)
    except BrokenPromise as error:
        return str(error)
    finally:
        promises.UNUSUAL.clear()
        UNPROMISED.clear()


def nothing(*_arguments, **_options):
    pass


def two_layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


@pytest.fixture
def dispatched(tmp_path):
    return big_modeling.dispatch_model(two_layers(), {"0": "disk", "1": "cpu"}, offload_dir=tmp_path)


@pytest.fixture
def on_disk(tmp_path):
    return ct.offload_module(nn.Linear(4, 4), CPU, "disk", offload_dir=str(tmp_path))


@pytest.mark.parametrize(
    ("owner", "function"),
    [
        (big_modeling, "dispatch_model"),
        (modeling, "load_checkpoint_in_model"),
        (big_modeling, "load_checkpoint_and_dispatch"),
    ],
)
def test_accelerate_refuses_a_wrong_placement(monkeypatch, owner, function):
    arguments = two_layers(), {"0": "disk", "1": "cpu"}
    assert not broken(accelerate_habits.misuse_before, *arguments)
    monkeypatch.setattr(owner, function, nothing)
    assert f"`{function}` should refuse" in broken(accelerate_habits.misuse_before, *arguments)


def test_accelerate_refuses_to_move_or_misfill_an_offloaded_model(monkeypatch, dispatched):
    assert not broken(accelerate_habits.misuse_after, dispatched)
    dispatched.to = nothing
    assert "moving a model" in broken(accelerate_habits.misuse_after, dispatched)
    monkeypatch.setattr(modeling, "set_module_tensor_to_device", nothing)
    assert "a name that the module lacks" in broken(accelerate_habits.misuse_after, dispatched)


def test_accelerate_may_record_a_map_in_its_own_spelling(dispatched):
    dispatched.hf_device_map = {"": 0}
    assert not broken(accelerate_habits.after_dispatch, dispatched, {"": torch.device("cuda:0")})
    assert "that it is given" in broken(accelerate_habits.after_dispatch, dispatched, {"": 1})


def test_accelerate_leaves_nothing_of_a_hook(dispatched):
    assert "attributes" in broken(accelerate_habits.after_removal, dispatched)
    hooks.remove_hook_from_module(dispatched, recurse=True)
    assert not broken(accelerate_habits.after_removal, dispatched)


def test_accelerate_aligns_a_module_to_the_device_that_it_is_given(monkeypatch, dispatched):
    assert not broken(aligning.visit_the_cpu, dispatched[0])
    monkeypatch.setattr(hooks.AlignDevicesHook, "pre_forward", nothing)
    assert "on the device" in broken(aligning.visit_the_cpu, dispatched[0])


def test_accelerate_has_a_default_budget_for_every_device():
    assert not broken(plans.check_default_budgets, modeling.get_max_memory())
    assert "a budget" in broken(plans.check_default_budgets, {})


@pytest.mark.parametrize("function", ["offload_module", "update_offload_parameter"])
def test_compressed_tensors_refuses_a_misuse(monkeypatch, on_disk, function):
    assert not broken(ct_habits.misuse, on_disk)
    monkeypatch.setattr(ct, function, nothing)
    assert f"`{function}` should refuse" in broken(ct_habits.misuse, on_disk)


def test_compressed_tensors_may_keep_the_file_of_a_deleted_tensor_only_for_a_tie(on_disk):
    def forget(name):
        with ct_habits.deleting(on_disk, on_disk, name):
            del on_disk._parameters.offloaded_values[name]

    slots = on_disk._parameters.offloaded_values
    slots["tied"] = slots["weight"]
    assert not broken(forget, "weight")
    assert "delete the file" in broken(forget, "tied")


def test_compressed_tensors_stages_every_value(on_disk):
    assert "to the host" in broken(ct_habits.after_staging, on_disk, False)
    stage_module_offload(on_disk)
    assert not broken(ct_habits.after_staging, on_disk, False)


def test_compressed_tensors_loads_once_while_offloading_is_disabled(on_disk):
    assert "only once" in broken(ct_habits.check_kept, on_disk)
    with ct.disable_offloading():
        assert not broken(ct_habits.check_kept, on_disk)


def test_compressed_tensors_keeps_the_attributes_of_a_tensor(on_disk):
    assert "attributes" in broken(ct_habits.check_marks, on_disk)
    marked = nn.Linear(4, 4)
    ct_habits.mark(marked)
    assert not broken(ct_habits.check_marks, ct.offload_module(marked, CPU, CPU))


def test_compressed_tensors_removes_to_where_it_is_told(on_disk):
    def remove(onload):
        with ct_habits.removing(on_disk, onload=True):
            ct.remove_dispatch(on_disk, onload_tensors=onload)

    assert "`onload_tensors`" in broken(remove, False)
    on_disk = ct.offload_module(nn.Linear(4, 4), CPU, CPU)
    assert not broken(remove, True)


def test_compressed_tensors_leaves_nothing_of_accelerate(monkeypatch, dispatched):
    with monkeypatch.context() as patch:
        patch.setattr(ct, "from_accelerate", nothing)
        assert "neither" in broken(ct_habits.convert_from_accelerate, dispatched)
    assert not broken(ct_habits.convert_from_accelerate, dispatched)


def test_compressed_tensors_is_held_to_the_memory_that_it_is_given(monkeypatch):
    """A layer has 80 bytes."""
    assert not broken(ct_habits.after_refusal, two_layers(), 79, [])
    assert "every part fits" in broken(ct_habits.after_refusal, two_layers(), 80, [])
    device, layer = torch.device("cuda:0"), ct.offload_module(nn.Linear(4, 4), CPU, CPU)
    monkeypatch.setattr(ct, "get_execution_device", lambda _: device)
    assert "leave room" in broken(ct_habits.after_planning, layer, {device: 79}, 0)
    monkeypatch.setattr(ct, "get_offloaded_device", lambda _: device)
    assert not broken(ct_habits.after_planning, layer, {device: 80}, 0)
    assert "within its memory" in broken(ct_habits.after_planning, layer, {device: 80}, 1)
