"""compressed-tensors up to release 0.13: helpers over accelerate's hooks."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any

import compressed_tensors
import torch
from accelerate.hooks import remove_hook_from_module
from compressed_tensors.utils import offload as ct
from torch import Tensor, nn

from offcheck import Adapter, Declined, Layout, Stored, Tier
from offcheck.adapters.accelerate_store import offloading_hook, stored_by_hook
from offcheck.adapters.trees import decline_compiled, owner, plain_device, shared_modules

_DISPATCHES = hasattr(ct, "offloaded_dispatch")


class CompressedTensors(Adapter):
    name = "compressed-tensors"
    version = compressed_tensors.__version__
    packages: Collection[str] = ("compressed_tensors", "accelerate")
    claims: Collection[str] = (
        "stays-meta.parameters",
        "same-output",
        "same-state",
        "ties-hold.separate",
        "placement.parameters",
        "placement.buffers",
        "placement.execution",
        "placement.scope",
        "placement.answers",
        "accepts-valid",
        "clean-removal.plain",
        "bounded-memory.peak",
        "bounded-memory.leak",
    )
    # Inherited from accelerate, which does not document them either.
    advisories: Collection[str] = (
        "clean-removal.ties",
        "recovers.forward",
        "recovers.memory",
        "recovers.next-step",
    )
    # Not tied-write: an update rebinds one key of the store. Not nested-scope: a scope restores the
    # hook's flag to True, whatever it was.
    accepts: Collection[str] = (
        "partial-offload",
        "forward-in-scope",
        "write-in-scope",
        "forward-fault",
        *(["redispatch"] if _DISPATCHES else []),
    )
    # The disk is refused, and `disable_offloading` patches the hook of every model in the process.
    # What accelerate's hooks do to a `defaultdict` or a tie within a module is no fault of this library's.
    rejects: Collection[str] = ("disk", "two-models", "defaultdict-io", "same-module-tie", "work-on-compiled")

    def stored(self, model: nn.Module, tensor: str) -> Stored | None:
        return stored_by_hook(model, tensor)

    def offload(self, model: nn.Module, module: str, to: Tier, device: torch.device, layout: Layout) -> None:
        decline_compiled(model)
        if to == "disk":
            raise Declined("this release does not offload to disk")
        offload = ct.offloaded_dispatch if _DISPATCHES else ct.force_cpu_offload
        offload(model.get_submodule(module), device)

    def remove(self, model: nn.Module) -> None:
        decline_compiled(model)
        if hasattr(ct, "remove_dispatch"):
            ct.remove_dispatch(model)
        else:
            remove_hook_from_module(model, recurse=True)
        model.to("cpu")

    def usable_device(self, model: nn.Module, module: str) -> Any:
        return ct.get_execution_device(self._asked_about(model, module))

    def is_offloaded(self, model: nn.Module, module: str) -> Any:
        decline_compiled(model)
        part = model.get_submodule(module)
        hook = offloading_hook(part)
        if hook is not None and not hook.offload:
            self.unpromised("a scope works by making its modules count as not offloaded", "placement.answers")
        return ct.has_offloaded_params(part if hook is None else self._asked_about(model, module))

    def _asked_about(self, model: nn.Module, module: str) -> nn.Module:
        part = model.get_submodule(module)
        if not list(part.parameters(recurse=False)):
            self.unpromised("the helpers answer for a module's parameters", "placement.answers")
        return part

    def update(self, model: nn.Module, tensor: str, value: Tensor) -> None:
        ct.update_offload_parameter(*owner(model, tensor), value)

    def add_tensor(self, model: nn.Module, tensor: str, new: Tensor, persistent: bool) -> None:
        module, name = owner(model, tensor)
        hook = offloading_hook(module)
        # Buffers stay where their module runs, so they need no helper and have none.
        if not isinstance(new, nn.Parameter):
            device = hook.execution_device if hook else _resident_device(model, tensor)
            module.register_buffer(name, new.to(device), persistent)
            return
        if not hook:
            new.data = new.data.to(self._unhooked_device(model, tensor))
        ct.register_offload_parameter(module, name, new)

    def delete_tensor(self, model: nn.Module, tensor: str) -> None:
        module, name = owner(model, tensor)
        if name in module._parameters:
            ct.delete_offload_parameter(module, name)
        else:
            delattr(module, name)

    def add_module(self, model: nn.Module, module: str, new: nn.Module) -> None:
        parent, name = owner(model, module)
        if not offloading_hook(parent):
            new.to(self._unhooked_device(model, module))
        elif list(new.buffers()) or any(child.state_dict() for child in new.children()):
            self.unpromised("the helper offloads a module's own tensors, buffers included, and none below")
        ct.register_offload_module(parent, name, new)

    def _unhooked_device(self, model: nn.Module, path: str) -> torch.device:
        """Where a new parameter goes, in a module that has no hook to offload it."""
        own = list(owner(model, path)[0].parameters(recurse=False))
        if not own and any(map(offloading_hook, model.modules())):
            self.unpromised("a module that was offloaded without parameters has no hook to pass on")
        return _resident_device(model, path)

    def delete_module(self, model: nn.Module, module: str) -> None:
        if not shared_modules(model).isdisjoint(model.get_submodule(module).modules()):
            self.unpromised("the helper deletes the module's parameters, under all of the module's names")
        ct.delete_offload_module(*owner(model, module))

    def load_module(self, model: nn.Module, module: str) -> AbstractContextManager[object]:
        decline_compiled(model)
        scope: AbstractContextManager[object] = ct.align_modules(model.get_submodule(module))
        return scope

    if hasattr(ct, "disable_offloading"):

        def keep_loaded(self, model: nn.Module) -> AbstractContextManager[object]:
            scope: AbstractContextManager[object] = ct.disable_offloading()
            return scope


def _resident_device(model: nn.Module, path: str) -> torch.device:
    """Where the user puts what is new in a module that has no hook. All of a model runs on one device."""
    decline_compiled(model)
    hook = next(filter(None, map(offloading_hook, model.modules())), None)
    return torch.device(hook.execution_device) if hook else plain_device(model, path)
