"""What accelerate 1.x says or does that no clause describes. docs/reference/libraries lists it."""

import inspect
from collections.abc import Mapping
from functools import partial
from tempfile import NamedTemporaryFile
from typing import Any

import torch
from accelerate import big_modeling
from accelerate.utils import modeling
from torch import nn

from offcheck import DeviceMap, promised, refuses, usual
from offcheck.adapters.accelerate_store import offloading_hook
from offcheck.adapters.trees import own_tensors

INITIALIZED = "_is_hf_initialized"
"""transformers initialises a parameter again if it has lost this."""


def after_dispatch(model: nn.Module, device_map: Mapping[str, Any] | str) -> None:
    recorded = vars(model).get("hf_device_map")
    promised(recorded is not None, "dispatch_model", "record the map in `hf_device_map`")
    if recorded is not None and not isinstance(device_map, str):
        usual(_plain(recorded) == _plain(device_map), "dispatch_model", "record the map that it is given")


def _plain(device_map: Mapping[str, Any]) -> dict[str, str]:
    """With one spelling for each accelerator."""
    return {name: str(target).removeprefix("cuda:") for name, target in device_map.items()}


def returns_to_input(model: nn.Module) -> bool:
    """Whether a dispatched model's hooks should bring its output back. Those of an offloaded root do not."""
    return "_hf_hook" in vars(model) and offloading_hook(model) is None


def after_hooking(model: nn.Module) -> None:
    """`generate` reads a forward's signature, to see which arguments it takes."""
    kept = not isinstance(inspect.unwrap(model.forward), partial)
    usual(kept, "add_hook_to_module", "keep the signature of `forward`")


def after_removal(model: nn.Module) -> None:
    left = any(name in vars(each) for each in model.modules() for name in ("_hf_hook", "_old_forward"))
    usual(not left, "remove_hook_from_module", "leave none of a hook's attributes")


def mark(model: nn.Module) -> None:
    for parameter in model.parameters():
        vars(parameter)[INITIALIZED] = True


def check_marks(model: nn.Module, function: str) -> None:
    kept = all(INITIALIZED in vars(parameter) for parameter in model.parameters())
    promised(kept, function, f"keep a parameter's `{INITIALIZED}`")


def misuse_before(model: nn.Module, device_map: DeviceMap) -> None:
    # The checkpoint is valid and empty, so a call that is not refused changes nothing.
    with NamedTemporaryFile(suffix=".bin") as checkpoint:
        torch.save({}, checkpoint.name)
        if "disk" in device_map.values():
            call = partial(big_modeling.dispatch_model, model, device_map)
            refuses(call, "dispatch_model", "a map with the disk and no `offload_dir`")
            call = partial(modeling.load_checkpoint_in_model, model, checkpoint.name, device_map)
            refuses(call, "load_checkpoint_in_model", "a map with the disk and no `offload_folder`")
        call = partial(big_modeling.load_checkpoint_and_dispatch, model, checkpoint.name, "fastest")
        refuses(call, "load_checkpoint_and_dispatch", "a strategy that it does not have")


def misuse_after(model: nn.Module) -> None:
    put, name = partial(modeling.set_module_tensor_to_device, model), "set_module_tensor_to_device"
    refuses(partial(put, "no_such_tensor", "cpu"), name, "a name that the module lacks")
    for path, tensor in own_tensors(model).items() or model.named_parameters():
        if tensor.is_meta:
            refuses(partial(put, path, "cpu"), name, "a placeholder and no value")
            wrong = torch.empty(1, *tensor.shape, device="meta")
            refuses(partial(put, path, "meta", wrong), name, "a value of another shape")
            break
    if "hf_device_map" in vars(model) and any(parameter.is_meta for parameter in model.parameters()):
        moves: list[Any] = [partial(model.to, "meta"), *([model.cuda] if torch.cuda.is_available() else [])]
        for move in moves:
            refuses(move, "dispatch_model", "moving a model that it has offloaded")
