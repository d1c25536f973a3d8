"""What accelerate 1.x says or does that no clause describes. docs/libraries/accelerate.md lists it."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from accelerate import big_modeling
from accelerate.utils import modeling
from torch import nn

from offcheck import DeviceMap
from offcheck.adapters.accelerate_store import offloading_hook
from offcheck.adapters.trees import own_tensors
from offcheck.promises import promised, refuses, usual

INITIALIZED = "_is_hf_initialized"
"""transformers initialises a parameter again if it has lost this."""


def after_dispatch(model: nn.Module, device_map: Mapping[str, Any] | str) -> None:
    recorded = vars(model).get("hf_device_map")
    holds = recorded is not None and (isinstance(device_map, str) or recorded == device_map)
    promised(holds, "dispatch_model", "record the map in `hf_device_map`")


def returns_to_input(model: nn.Module) -> bool:
    """Whether a dispatched model's hooks should bring its output back. Those of an offloaded root do not."""
    return "_hf_hook" in vars(model) and offloading_hook(model) is None


def after_hooking(model: nn.Module) -> None:
    """`generate` reads a forward's signature, to see which arguments it takes."""
    kept = not isinstance(inspect.unwrap(model.forward), partial)
    usual(kept, "add_hook_to_module", "keep the signature of `forward`")


def after_removal(model: nn.Module) -> None:
    left = any(name in vars(each) for each in model.modules() for name in ("_hf_hook", "_old_forward"))
    promised(not left, "remove_hook_from_module", "leave none of a hook's attributes")


def mark(model: nn.Module) -> None:
    for parameter in model.parameters():
        vars(parameter)[INITIALIZED] = True


def check_marks(model: nn.Module, function: str) -> None:
    kept = all(INITIALIZED in vars(parameter) for parameter in model.parameters())
    usual(kept, function, f"keep a parameter's `{INITIALIZED}`")


def misuse_before(model: nn.Module, device_map: DeviceMap) -> None:
    if "disk" in device_map.values():
        call = partial(big_modeling.dispatch_model, model, device_map)
        refuses(call, ValueError, "dispatch_model", "a map with the disk and no `offload_dir`")
        call = partial(modeling.load_checkpoint_in_model, model, __file__, device_map)
        refuses(call, ValueError, "load_checkpoint_in_model", "a map with the disk and no `offload_folder`")
    call = partial(big_modeling.load_checkpoint_and_dispatch, model, __file__, "fastest")
    refuses(call, ValueError, "load_checkpoint_and_dispatch", "a strategy that it does not have")


def misuse_after(model: nn.Module) -> None:
    put, name = partial(modeling.set_module_tensor_to_device, model), "set_module_tensor_to_device"
    refuses(partial(put, "no_such_tensor", "cpu"), ValueError, name, "a name that the module lacks")
    for path, tensor in own_tensors(model).items() or model.named_parameters():
        if tensor.is_meta:
            refuses(partial(put, path, "cpu"), ValueError, name, "a placeholder and no value")
            wrong = torch.empty(1, *tensor.shape, device="meta")
            refuses(partial(put, path, "meta", wrong), ValueError, name, "a value of another shape")
            break
    if "hf_device_map" in vars(model) and any(parameter.is_meta for parameter in model.parameters()):
        moves: list[Any] = [partial(model.to, "meta"), *([model.cuda] if torch.cuda.is_available() else [])]
        for move in moves:
            refuses(move, RuntimeError, "dispatch_model", "moving a model that it has offloaded")
