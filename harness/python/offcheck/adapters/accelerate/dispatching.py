"""Placing a model by a map."""

from pathlib import Path
from typing import Any

import torch
from accelerate import big_modeling, hooks
from accelerate.utils import modeling, offload
from safetensors.torch import save_file
from torch import nn

from offcheck import DeviceMap, Target
from offcheck.adapters.accelerate import habits
from offcheck.adapters.accelerate.choices import SINCE_1_0, Chosen, picked
from offcheck.adapters.accelerate.spelling import spelt_folder, spelt_map, spelt_target
from offcheck.adapters.trees import own_tensors, target_of, ties


def only_device(device_map: DeviceMap) -> Target | None:
    """The device, if the map has no other target."""
    targets = set(device_map.values())
    return None if len(targets) != 1 or "disk" in targets else next(iter(targets))


def dispatch(
    model: nn.Module, device_map: DeviceMap, main: torch.device, folder: Path, options: Chosen, chosen: Chosen
) -> None:
    options = {**options, **picked(chosen, "skip_keys")}
    if chosen and any(target_of(device_map, name) is None for name in model.state_dict()):
        # It is for `dispatch_model` to refuse the map, before anything is moved or written.
        chosen = picked(chosen, "devices", "folder")
    only, forced = spelt_target(only_device(device_map), chosen), "force_hooks" in options
    if "by_tensor" in chosen and only is not None and not forced:
        return move_each(model, only, **picked(chosen, "non_blocking", "clear_cache"))
    # This hook moves `named_parameters`, which is one name of a tie. A wrapper would take it away.
    fits_one_hook = not ties(model) and not isinstance(model, nn.DataParallel)
    if "one_hook" in chosen and only is not None and forced and fits_one_hook:
        hooks.attach_align_device_hook_on_blocks(model, only, **picked(chosen, "skip_keys"))
        return None
    # "Will default to the first device in the `device_map`" that is an accelerator.
    first = next((target for target in device_map.values() if isinstance(target, int)), None)
    if first != main.index or "main_device" in chosen:
        options["main_device"] = "cpu" if main.index is None else spelt_target(main.index, chosen)
    if "state_dict" in chosen and main.index is not None:
        state = model.state_dict()
        options["state_dict"] = {name: state[name].cpu() for name in _sent_to("cpu", model, device_map)}
    needs_folder = "disk" in device_map.values()
    if "written" in chosen and (names := _sent_to("disk", model, device_map)):
        options["offload_index"] = write_store(model, names, folder, chosen["written"])
        needs_folder = chosen["written"] != "safetensors"
    is_written = "offload_index" in options and chosen.get("folder") == "missing"
    offload_dir, spelt = (
        spelt_folder(folder, needs_folder, {} if is_written else chosen),
        spelt_map(device_map, chosen),
    )
    if "misuse" in chosen:
        habits.misuse_before(model, device_map)
    if "marked" in chosen:
        habits.mark(model)
    big_modeling.dispatch_model(model, spelt, offload_dir=offload_dir, **options)
    if SINCE_1_0:
        habits.after_dispatch(model, spelt)
        habits.after_hooking(model)
    if "marked" in chosen:
        habits.check_marks(model, "dispatch_model")
    if "misuse" in chosen:
        habits.misuse_after(model)
    return None


def _sent_to(target: Target, model: nn.Module, device_map: DeviceMap) -> list[str]:
    return [name for name in model.state_dict() if target_of(device_map, name) == target]


@torch.no_grad()
def write_store(model: nn.Module, names: list[str], folder: Path, form: str) -> dict[str, Any] | None:
    """Puts tensors on disk beforehand. Returns their index, unless the folder has it."""
    state, index = model.state_dict(), dict[str, Any]()
    if form == "safetensors":
        file = str(folder / "weights.safetensors")
        save_file({f"stored.{name}": state[name].cpu().contiguous().clone() for name in names}, file)
        for name in names:
            dtype = str(state[name].dtype).removeprefix("torch.")
            index[name] = {"safetensors_file": file, "weight_name": f"stored.{name}", "dtype": dtype}
    elif form == "index":
        for name in names:
            offload.offload_weight(state[name], name, folder, index)
    else:
        # In two parts, since a second call is to add to the folder's index.
        for part in (names[::2], names[1::2]):
            offload.offload_state_dict(folder, {name: state[name] for name in part})
    return index or None


@torch.no_grad()
def move_each(model: nn.Module, device: Any, **options: bool) -> None:
    """Moves one tensor at a time. That makes a new one, so the other names of a tie are bound to it."""
    moved: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules():
        for name, tensor in own_tensors(module).items():
            if tensor in moved:
                setattr(module, name, moved[tensor])
            else:
                modeling.set_module_tensor_to_device(module, name, device, **options)
                moved[tensor] = getattr(module, name)
    if options.get("non_blocking") and torch.cuda.is_available():
        torch.cuda.synchronize()
