"""Hooks that move or cast a plain model's weights, which are put on it for one forward.

No step stands for them, as they leave no placeholders. But the forward must give the same output, and
leave the same model.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import accelerate
import torch
from accelerate import big_modeling, hooks
from torch import nn
from torch._dynamo.eval_frame import OptimizedModule

from offcheck import promised
from offcheck.adapters.accelerate.choices import Chosen, picked
from offcheck.adapters.trees import own_tensors
from offcheck.networks.modules import WIDTH, program_of


def applies(model: nn.Module, chosen: Chosen) -> bool:
    if not picked(chosen, "storage_dtype", "with_hook"):
        return False
    hooked = any(isinstance(each, OptimizedModule) or "_hf_hook" in vars(each) for each in model.modules())
    # A root that calls itself would lose the hooks half-way.
    return not hooked and not program_of(model).reentrant and bool(list(model.parameters()))


def hook_next_forward(model: nn.Module, chosen: Chosen) -> nn.Module | None:
    """Returns the stage before the model, if it makes one. Keep that, so that its memory is counted."""
    earlier = nn.Linear(8, 8) if chosen.get("with_hook") == "after-another" else None
    afterwards = ExitStack()
    with ExitStack() as stack:
        if "storage_dtype" in chosen:
            stack.enter_context(_casting(model, chosen))
        if "with_hook" in chosen:
            stack.enter_context(_on_cpu_until_called(model, chosen["with_hook"], earlier))
        stack.enter_context(model.register_forward_hook(lambda *_: afterwards.close(), always_call=True))
        afterwards.push(stack.pop_all())
    return earlier


@contextmanager
def _on_cpu_until_called(model: nn.Module, how: str, earlier: nn.Module | None) -> Iterator[None]:
    device = next(model.parameters()).device
    options: dict[str, Any] = (
        {} if how == "default-device" and device.index == 0 else {"execution_device": device}
    )
    if earlier is not None:
        # The stage before it in a pipeline, which must leave the device when the model is called.
        _, options["prev_module_hook"] = big_modeling.cpu_offload_with_hook(earlier, device)
        earlier(torch.zeros(1, 8))
    try:
        _, hook = big_modeling.cpu_offload_with_hook(model, **options)
    finally:
        # Finding the default device sets up state for the whole process.
        accelerate.state.PartialState._reset_state()
    try:
        waits = all(parameter.is_cpu for parameter in model.parameters())
        promised(waits, "cpu_offload_with_hook", "keep the model on the CPU until it is called")
        yield
    finally:
        hook.remove()


@contextmanager
def _casting(model: nn.Module, chosen: Chosen) -> Iterator[None]:
    storage = chosen["storage_dtype"]
    layers = {
        path: each
        for path, each in model.named_modules(remove_duplicate=False)
        if isinstance(each, (nn.Linear, nn.Conv1d))
    }
    compute = next((layer.weight.dtype for layer in layers.values()), storage)
    # By address, since removing hooks leaves a tie as two tensors with one storage.
    addresses = [
        (module, each.data_ptr()) for module in model.modules() for each in own_tensors(module).values()
    ]
    counts = Counter(address for _, address in addresses)
    tied = {module for module, address in addresses if counts[address] > 1}
    lossy = {
        path: each for path, each in layers.items() if each in tied or not _survives(each, storage, compute)
    }
    options = picked(chosen, "non_blocking")
    if lossy and "skip_classes" in chosen:
        options["skip_modules_classes"] = tuple({type(each) for each in lossy.values()})
    elif lossy:
        options["skip_modules_pattern"] = tuple(f"^{re.escape(path)}$" for path in lossy)
    try:
        big_modeling.attach_layerwise_casting_hooks(model, storage, compute, **options)
        _check_stored(layers, lossy, storage)
        yield
    finally:
        for layer in layers.values():
            if "_hf_hook" in vars(layer):
                hooks.remove_hook_from_module(layer)
            if layer not in lossy.values():
                layer.to(compute)


def _check_stored(layers: dict[str, Any], skipped: dict[str, Any], storage: torch.dtype) -> None:
    """Only a layer with none above it is sure to be reached, and one of a skipped class is skipped too."""
    cast = [
        layer
        for path, layer in layers.items()
        if not any(isinstance(layer, type(other)) for other in skipped.values())
        and not any(other != path and (not other or path.startswith(f"{other}.")) for other in layers)
    ]
    holds = all(layer.weight.dtype == storage for layer in cast)
    promised(holds, "attach_layerwise_casting_hooks", "keep a layer's weight in the storage dtype")


def _survives(layer: nn.Module, storage: torch.dtype, compute: torch.dtype) -> bool:
    """Whether casting it there and back changes nothing. A cast would take its children along."""
    floats = [each.cpu() for each in own_tensors(layer).values() if each.is_floating_point()]
    # A cast holds both copies for a moment, and a forward has room for that only if they are small.
    if any(each.numel() > WIDTH**2 for each in floats):
        return False
    same = (each.dtype == compute and torch.equal(each.to(storage).to(compute), each) for each in floats)
    return not layer._modules and all(same)
