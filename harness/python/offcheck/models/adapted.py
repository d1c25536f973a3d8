"""The ways to offload a real model that follow from an adapter's own methods."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from offcheck.adapter import Adapter
from offcheck.contract import DeviceMap, Layout, Step, Target, Tier
from offcheck.models.steps import saved_in, state_of, unchanged
from offcheck.models.ways import Way

WITHOUT_PRELOAD = "the model names classes that must be loaded whole, and this call is not told of them"


def dispatch(
    adapter: Adapter, model: nn.Module, device_map: DeviceMap, device: str, blocks: list[str], folder: str
) -> Any:
    placed = adapter.dispatch(
        model, device_map, torch.device(device), False, Layout(False, blocks, Path(folder))
    )
    return model if placed is None else placed


def plan_and_dispatch(
    adapter: Adapter,
    model: nn.Module,
    budgets: dict[Target, int],
    device: str,
    blocks: list[str],
    folder: str,
) -> Any:
    planned: Any = adapter.plan(model, budgets, blocks, None)
    if device != "cpu" and {"cpu", "disk"}.issuperset(map(str, planned.values())):
        device = "cpu"
    placed = dispatch(adapter, model, dict(planned), device, blocks, folder)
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


def ways_from_methods(operations: Collection[str]) -> Iterator[Way]:
    steps = (Step(read_state, state_of), Step(save, state_of), Step(remove, unchanged))
    offered = tuple(step for step in steps if step.name in operations)
    ways = {
        "dispatch": (dispatch, {"dispatch"}),
        "planned": (plan_and_dispatch, {"plan", "dispatch"}),
        "offload": (offload, {"offload"}),
    }
    for name, (place, needs) in ways.items():
        if needs.issubset(operations):
            yield Way(name, place, offered, applies=lambda model: isinstance(model, nn.Module))
