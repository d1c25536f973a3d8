"""Planning a map."""

from typing import Any, NamedTuple

import torch
from accelerate.utils import modeling
from torch import nn

from offcheck import DeviceMap
from offcheck.adapters.accelerate import plans
from offcheck.adapters.accelerate.choices import SINCE_1_0, UNITS, Chosen, picked
from offcheck.adapters.accelerate.spelling import spelt_dtype


class Plan(NamedTuple):
    """A map, and what a load needs to plan the same one by itself."""

    device_map: DeviceMap
    outline: list[object]
    arguments: dict[str, Any]

    def gives(
        self, device_map: DeviceMap, main: torch.device, model: nn.Module, dtype: torch.dtype | None
    ) -> bool:
        # The planner fills the lowest accelerator first, which makes that the main one.
        lowest = min((each for each in device_map.values() if isinstance(each, int)), default=None)
        return (self.device_map, self.outline, lowest) == (device_map, _outline(model, dtype), main.index)


def _outline(model: nn.Module, dtype: torch.dtype | None) -> list[object]:
    """All that the planner goes by, besides its budgets and classes."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    modules = [name for name, _ in model.named_modules(remove_duplicate=False)]
    return [dtype, *modules, *((name, tensor.shape, tensor.dtype) for name, tensor in tensors)]


def limits(budgets: plans.Budgets, no_split: list[str], chosen: Chosen) -> dict[str, Any]:
    """The arguments that the planner shares with a load, each left out if the step has none."""
    found: dict[str, Any] = {}
    if budgets:
        unit = chosen.get("unit")
        found["max_memory"] = {
            device: f"{size / UNITS[unit]}{unit}" if unit else size for device, size in budgets.items()
        }
    if no_split:
        is_bare = "one_class" in chosen and len(no_split) == 1
        found["no_split_module_classes"] = no_split[0] if is_bare else no_split
    return found


def plan(
    model: nn.Module, budgets: plans.Budgets, no_split: list[str], dtype: torch.dtype | None, chosen: Chosen
) -> DeviceMap:
    sizes = plans.Sizes(model, dtype, exact="special_dtypes" in chosen)
    if SINCE_1_0 and not budgets:
        plans.check_default_budgets(modeling.get_max_memory())
    arguments = {**limits(budgets, no_split, chosen), "dtype": spelt_dtype(dtype, chosen)}
    if "special_dtypes" in chosen:
        # Each tensor is an exception to a dtype that is too small, so ignoring one overfills a device.
        tensors = [*model.named_parameters(), *model.named_buffers()]
        arguments["dtype"] = spelt_dtype(torch.float8_e4m3fn, chosen)
        arguments["special_dtypes"] = {
            name: spelt_dtype(dtype or tensor.dtype, chosen)
            for name, tensor in tensors
            if tensor.is_floating_point()
        }
    if "strategy" in chosen:
        low_zero = chosen["strategy"] == "balanced_low_0"
        arguments["max_memory"] = modeling.get_balanced_memory(model, low_zero=low_zero, **arguments)
        plans.check_balance(sizes, budgets, arguments["max_memory"], low_zero)
    keywords = picked(chosen, "verbose", "clean_result", "offload_buffers", "fallback_allocation")
    device_map = dict(modeling.infer_auto_device_map(model, **arguments, **keywords))
    if SINCE_1_0:
        plans.check_map(model, sizes, device_map, budgets, no_split, chosen)
    return device_map


def for_a_load(
    model: nn.Module, device_map: DeviceMap, arguments: Chosen, dtype: torch.dtype | None, chosen: Chosen
) -> Plan | None:
    """`None` if the plan has an option that a load cannot pass on."""
    if picked(chosen, "special_dtypes", "clean_result", "fallback_allocation"):
        return None
    strategy = chosen.get("strategy", "sequential")
    return Plan(device_map, _outline(model, dtype), {**arguments, "device_map": strategy})
