"""The ways to offload a real model that follow from an adapter's own methods."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from offcheck.adapter import Adapter
from offcheck.contract import Declined, DeviceMap, Layout, Step, Target, Tier
from offcheck.models.steps import blocks_of, saved_in, state_of, unchanged
from offcheck.networks.values import decode_map, encode_target
from offcheck.ways import Way


def dispatch_by_hand(
    adapter: Adapter, model: nn.Module, device_map: DeviceMap, device: str, blocks: list[str], folder: str
) -> Any:
    modules = dict(model.named_modules(remove_duplicate=False))
    moved = [key for key, target in device_map.items() if key not in modules and target != "cpu"]
    if moved and "tensor-key" not in adapter.accepts:
        raise Declined(
            f"the map has to name the tensor {moved[0]}, and the adapter does not accept `tensor-key`"
        )
    return dispatch(adapter, model, device_map, device, blocks, folder)


def dispatch(
    adapter: Adapter, model: nn.Module, device_map: DeviceMap, device: str, blocks: list[str], folder: str
) -> Any:
    placed = adapter.dispatch(
        model, device_map, torch.device(device), False, Layout(False, blocks, Path(folder))
    )
    return model if placed is None else placed


def plan(adapter: Adapter, model: nn.Module, budgets: dict[Target, int]) -> DeviceMap:
    answer = adapter.plan(model, budgets, blocks_of(model), None)
    # A planner may answer with `torch.device`s, which a map does not hold.
    return decode_map({key: encode_target(target) for key, target in answer.items()})


def plan_and_dispatch(
    adapter: Adapter,
    model: nn.Module,
    budgets: dict[Target, int],
    device: str,
    blocks: list[str],
    folder: str,
) -> Any:
    planned = plan(adapter, model, budgets)
    if not any(isinstance(target, int) for target in planned.values()):
        device = "cpu"
    placed = dispatch(adapter, model, planned, device, blocks, folder)
    placed.hf_device_map = planned
    return placed


def offload(adapter: Adapter, model: nn.Module, to: Tier, device: str, blocks: list[str], folder: str) -> Any:
    placed = adapter.offload(model, "", to, torch.device(device), Layout(False, blocks, Path(folder)))
    return model if placed is None else placed


def read_state(model: nn.Module, adapter: Adapter) -> Any:
    return adapter.read_state(model)


def save(model: nn.Module, adapter: Adapter, folder: str) -> dict[str, Tensor]:
    adapter.save(model, Path(folder), None)
    return saved_in(folder)


def remove(model: nn.Module, adapter: Adapter) -> Any:
    return adapter.remove(model)


def savable_state(model: nn.Module) -> dict[str, Tensor]:
    """Raises for what no file of safetensors can hold, whether or not it is offloaded."""
    state = state_of(model)
    if odd := [name for name, value in state.items() if type(value) is not Tensor]:
        raise Declined(f"safetensors cannot hold a {type(state[odd[0]]).__name__}")
    return state


def ways_from_methods(operations: Collection[str]) -> Iterator[Way]:
    steps = (Step(read_state, state_of), Step(save, savable_state), Step(remove, unchanged))
    offered = tuple(step for step in steps if step.name in operations)
    ways: dict[str, tuple[Any, set[str]]] = {
        "dispatch": (dispatch_by_hand, {"dispatch"}),
        "planned": (plan_and_dispatch, {"plan", "dispatch"}),
        "offload": (offload, {"offload"}),
    }
    for name, (place, needs) in ways.items():
        if needs.issubset(operations):
            planner = plan if "plan" in needs else None
            yield Way(name, place, offered, lambda model: isinstance(model, nn.Module), plan=planner)


def operations_of(way: Way) -> list[str]:
    """The adapter's operations that a way and its steps call."""
    placing = {dispatch_by_hand: ["dispatch"], plan_and_dispatch: ["plan", "dispatch"], offload: ["offload"]}
    steps = [step.name for step in way.steps if step.take in (read_state, save, remove)]
    return next((names for place, names in placing.items() if place is way.place), []) + steps
