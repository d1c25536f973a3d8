"""Loading a checkpoint into a skeleton."""

from contextlib import nullcontext, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from accelerate import big_modeling
from accelerate.utils import modeling
from torch import Tensor, nn

from offcheck import DeviceMap, Target, promised, usual
from offcheck.adapters.accelerate import habits
from offcheck.adapters.accelerate.checkpoints import rewritten
from offcheck.adapters.accelerate.choices import KEEPS_MARKS, SINCE_1_0, Chosen, picked
from offcheck.adapters.accelerate.dispatching import only_device
from offcheck.adapters.accelerate.planning import Plan
from offcheck.adapters.accelerate.spelling import spelt_dtype, spelt_folder, spelt_map
from offcheck.adapters.trees import own_tensors, with_main_first
from offcheck.models.steps import saved_in

_READS_SAFETENSORS = hasattr(modeling, "load_state_dict")

# A load without a map imports this, which would otherwise happen in every fork.
with suppress(ImportError):
    import_module("torch.distributed.checkpoint.state_dict")


def placement(
    model: nn.Module,
    device_map: DeviceMap,
    main: torch.device,
    dtype: torch.dtype | None,
    plan: Plan | None,
    chosen: Chosen,
) -> dict[str, Any]:
    """The arguments that give this map: the map itself, or those from which the load plans it."""
    if "replan" in chosen and plan and plan.gives(device_map, main, model, dtype):
        return {**plan.arguments}
    if "auto_map" in chosen and (only := only_device(device_map)) is not None:
        limits = {"max_memory": {only: "4GiB"}, "no_split_module_classes": ["Linear"]}
        return {"device_map": chosen["auto_map"], **limits}
    ordered = with_main_first(device_map, main)
    return {"device_map": spelt_map(ordered, chosen)}


def load(
    model: nn.Module,
    checkpoint: Path,
    device_map: DeviceMap,
    dtype: torch.dtype | None,
    folder: Path,
    options: Chosen,
    chosen: Chosen,
) -> None:
    """`options` has the arguments for the layout and the placement."""
    reading = {"dtype": spelt_dtype(dtype, chosen), **picked(chosen, "offload_state_dict", "full_state_dict")}
    # A step's checkpoint may lack names or have others, and must load all the same.
    if "strict" in chosen and saved_in(str(checkpoint.parent)).keys() == model.state_dict().keys():
        reading["strict"] = True
    unmapped = only_device(device_map) if "no_map" in chosen else None
    if unmapped is not None:
        rebuild(model, unmapped, **picked(chosen, "include_buffers"))
    elif "skeleton" in chosen:
        rebuild(model, "cpu" if chosen["skeleton"] == "real" else None, **picked(chosen, "include_buffers"))
    form = chosen.get("checkpoint", "") if _READS_SAFETENSORS else "pickle"
    as_it_is = form in ("", "folder")
    with nullcontext(checkpoint) if as_it_is else rewritten(checkpoint, pickled="pickle" in form) as file:
        path = str(file.parent if "folder" in form else file)
        if unmapped is not None:
            big_modeling.load_checkpoint_and_dispatch(model, path, **reading)
            for name, _ in model.named_buffers(remove_duplicate=False):
                modeling.set_module_tensor_to_device(model, name, unmapped)
            return
        options = {**options, **picked(chosen, "skip_keys")}
        reading["offload_folder"] = spelt_folder(folder, "disk" in device_map.values(), chosen)
        if "keep_in_fp32_modules" in chosen and _ends_in_fp32(model, dtype):
            # All is exempt from the cast, so nothing may be cast.
            kept = sorted({name.partition(".")[0] for name in model.state_dict()})
            exempt = {"dtype": spelt_dtype(torch.float16, chosen), "keep_in_fp32_modules": kept}
        else:
            exempt = {}
        if isinstance(options["device_map"], str) or not (exempt or "two_calls" in chosen):
            big_modeling.load_checkpoint_and_dispatch(model, path, **options, **reading)
        else:
            shared = picked(options, "device_map", "offload_buffers")
            modeling.load_checkpoint_in_model(model, path, **shared, **reading | exempt)
            big_modeling.dispatch_model(model, offload_dir=reading["offload_folder"], **options)
    if SINCE_1_0:
        habits.after_dispatch(model, options["device_map"])


def _ends_in_fp32(model: nn.Module, dtype: torch.dtype | None) -> bool:
    floats = (each for each in model.state_dict().values() if each.is_floating_point())
    return all((dtype or each.dtype) == torch.float32 for each in floats)


@torch.no_grad()
def rebuild(model: nn.Module, device: Target | None, **options: bool) -> None:
    """Makes every tensor anew as a model's constructor would, on the device or else without weights."""
    slots = [(module, *each) for module in model.modules() for each in own_tensors(module).items()]
    made: dict[Tensor, Tensor] = {}
    if device is None:
        scope = big_modeling.init_empty_weights(**options)
    else:
        scope = big_modeling.init_on_device(torch.device(device), **options)
    register, place = nn.Module.register_parameter, torch.device("meta" if device is None else device)
    with scope:
        for module, name, old in slots:
            # No checkpoint has a non-persistent buffer, so it must not be left without a value.
            if options and device is None and name in module._non_persistent_buffers_set:
                made[old] = old
            if old not in made:
                new = torch.empty_strided(old.shape, old.stride(), dtype=old.dtype)
                usual(not options or new.device == place, "init_on_device", "make any new tensor there too")
                is_parameter = name in module._parameters
                new = nn.Parameter(new.zero_(), old.requires_grad) if is_parameter else new.copy_(old)
                if KEEPS_MARKS and is_parameter:
                    vars(new)[habits.INITIALIZED] = True
                setattr(module, name, new)
                made[old] = getattr(module, name)
                wanted = place if is_parameter or options else torch.device("cpu")
                promised(made[old].device == wanted, "init_on_device", "make each tensor where it is told to")
    promised(nn.Module.register_parameter is register, "init_on_device", "leave torch as it was")
    # Ties are made afterwards, because in the scope each name would get a tensor of its own.
    for module, name, old in slots:
        setattr(module, name, made[old])
    if KEEPS_MARKS:
        habits.check_marks(model, "init_on_device")
