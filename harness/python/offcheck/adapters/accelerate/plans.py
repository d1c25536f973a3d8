"""What makes a planned map good, beyond being valid. Sizes are counted here, and not by accelerate."""

from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from offcheck import DeviceMap, Target, promised, usual
from offcheck.adapters.accelerate.choices import Chosen
from offcheck.adapters.trees import shared_modules, target_of, ties

_PLANNER = "infer_auto_device_map"
_BALANCER = "get_balanced_memory"
Budgets = Mapping[Target, int]


class Sizes:
    def __init__(self, model: nn.Module, dtype: torch.dtype | None, exact: bool) -> None:
        """Unless it is told each `exact` dtype, the planner counts a cast only where that saves memory."""
        tensors = dict([*model.named_parameters(), *model.named_buffers()])
        self.of = {name: _bytes(tensor, dtype, exact) for name, tensor in tensors.items()}
        self.total = sum(self.of.values())
        self.agreed = all(tensor.dtype != torch.bool for tensor in tensors.values())
        """Whether accelerate counts alike. It takes a bool for one bit: acc-infer-bool-size."""


def check_balance(sizes: Sizes, given: Budgets, shares: Mapping[Target, float], low_zero: bool) -> None:
    """`shares` are the budgets that `get_balanced_memory` made of those `given`, if any were."""
    accelerators = sorted(each for each, room in given.items() if isinstance(each, int) and room)
    # A budget that is spelt with a unit may be rounded.
    promised(all(shares[each] <= room + 1 for each, room in given.items()), _BALANCER, "raise no budget")
    if len(accelerators) < 2 or not sizes.agreed or (low_zero and accelerators[0] != 0):
        return
    sharing = accelerators[1:] if low_zero else accelerators
    even = sizes.total // len(sharing)
    enough = all(shares[each] + 1 >= min(even, given[each]) for each in sharing)
    promised(enough, _BALANCER, "give each accelerator an even share of the model, if it has the room")
    bounded = all(shares[each] <= even + 1.25 * sizes.total for each in sharing[:-1])
    usual(bounded, _BALANCER, "hold all accelerators but the last to their share and one block")
    if low_zero:
        rest = max(0, sizes.total - sum(shares[each] for each in sharing))
        promised(shares[0] <= rest, _BALANCER, "leave accelerator 0 only what the others have no room for")


def check_default_budgets(budgets: Mapping[Target, int]) -> None:
    every = {*range(torch.cuda.device_count()), "cpu"}
    promised(budgets.keys() >= every, "get_max_memory", "give every accelerator and the CPU a budget")


def check_map(
    model: nn.Module,
    sizes: Sizes,
    device_map: DeviceMap,
    budgets: Budgets,
    no_split: list[str],
    chosen: Chosen,
) -> None:
    if "clean_result" not in chosen:
        promised(_is_grouped(device_map), _PLANNER, "give one key to a module that is all on one device")
    used = _used(model, sizes, device_map)
    if used is None or not budgets or "strategy" in chosen:
        return
    accelerators = sorted(each for each in budgets if isinstance(each, int))
    layers = _layers(model, sizes.of, no_split)
    for main, behind in ((next(iter(accelerators), None), ("cpu", "disk")), ("cpu", ("disk",))):
        offloaded = (size for path, size in layers.items() if target_of(device_map, path) in behind)
        if main is not None and used[main]:
            holds = used[main] + max(offloaded, default=0) <= budgets[main]
            usual(holds, _PLANNER, "leave room to bring back the largest layer that it offloads")
    if "fallback_allocation" not in chosen:
        order: list[Target] = [*accelerators, "cpu", "disk"]
        for index, device in enumerate(order[:-1]):
            later = sum(used[each] for each in order[index + 1 :])
            room = budgets.get(device, 0) - used[device] - 2 * max([0, *layers.values(), *sizes.of.values()])
            usual(not 0 < later <= room, _PLANNER, "fill a device before it uses the next")


def _used(model: nn.Module, sizes: Sizes, device_map: DeviceMap) -> Counter[Target | None] | None:
    """The bytes for each target. None where accelerate is known to miscount: ties, and blocks' buffers."""
    used: Counter[Target | None] = Counter()
    for name, size in sizes.of.items():
        used[target_of(device_map, name)] += size
    miscounted = (
        ties(model) or shared_modules(model) or any(it._buffers and it._modules for it in model.modules())
    )
    return used if sizes.agreed and not miscounted and None not in used else None


def _is_grouped(device_map: DeviceMap) -> bool:
    above = {key.rsplit(".", cuts)[0] for key in device_map for cuts in range(1, key.count(".") + 1)}
    for prefix in ("", *(f"{each}." for each in above)):
        inside = [target for key, target in device_map.items() if key.startswith(prefix)]
        if len(inside) > 1 and len(set(inside)) == 1:
            return False
    return True


def _bytes(tensor: Tensor, dtype: torch.dtype | None, exact: bool) -> int:
    cast = dtype.itemsize if dtype and tensor.is_floating_point() else tensor.element_size()
    return tensor.numel() * (cast if exact else min(cast, tensor.element_size()))


def _layers(model: nn.Module, sizes: dict[str, int], no_split: list[str]) -> dict[str, int]:
    """The bytes of each module below the root that cannot be split."""
    whole = (
        path
        for path, module in model.named_modules()
        if path and (not list(module.children()) or type(module).__name__ in no_split)
    )
    return {path: sum(size for name, size in sizes.items() if name.startswith(f"{path}.")) for path in whole}
