"""Changing the tensors and submodules of a model that compressed-tensors has offloaded."""

import torch
import torch.distributed as dist
from compressed_tensors import offload as ct
from torch import Tensor, nn

from offcheck import Options
from offcheck.adapters.compressed_tensors import habits, ranks
from offcheck.adapters.compressed_tensors.stores import Stores, is_cached, uncompiled
from offcheck.adapters.trees import owner, plain_device

_ABOUT_VALUES = ("same-state.values", "same-output.values", "clean-removal.plain")
_SETTINGS = [name for name in ("get_cache_init_kwargs", "get_cache_kwargs") if hasattr(ct, name)]


class Structure(Stores):
    _updating = Options("update", via=["setattr"])
    _replacing = Options("replace", via=["disable_onloading"])
    _writing = Options("update", writer=["last"]).for_ranks()
    _parallel = Options("replace", **({"parallel": [True]} if ranks.HAS_PARALLEL else {})).for_ranks()
    _adding = Options("add-module", **({"via": _SETTINGS} if _SETTINGS else {}))

    def update(self, model: nn.Module, tensor: str, value: Tensor) -> None:
        module, name = owner(uncompiled(model), tensor)
        if name in self._copied_ties.get(module, ()):
            reason = "each module is offloaded alone, so nothing keeps a tie that has to be copied"
            self.unpromised(reason, "ties-hold.write", *_ABOUT_VALUES)
        if not dist.is_initialized():
            return self._update(module, name, value)
        dist.barrier()
        for rank in ranks.writers(module, -1 if self._writing else 0):
            if rank == dist.get_rank():
                self._update(module, name, value)
            dist.barrier()

    def _update(self, module: nn.Module, name: str, value: Tensor) -> None:
        # Assigning over a tensor of the same size is documented as an update in place.
        if self._updating and is_cached(module):
            if self._module_scopes:
                reason = "torch reads what it assigns over, and a scope keeps all that is read"
                self.unpromised(reason, "bounded-memory.leak")
            setattr(module, name, nn.Parameter(value, False) if name in module._parameters else value)
        else:
            ct.update_offload_parameter(module, name, value)

    def replace(self, model: nn.Module, tensor: str, new: nn.Parameter) -> None:
        module, name = owner(uncompiled(model), tensor)
        _place(model, tensor, new)
        is_alone = not dist.is_initialized()
        if (
            self._parallel
            and not (is_alone or self._had_ties)
            and ranks.can_replace_in_parallel(model, module)
        ):
            ranks.replace_in_parallel(model, module, name, new)
        # What is assigned in this scope is stored as it is, so it must be where the cache keeps its values.
        elif (
            self._replacing
            and is_alone
            and is_cached(module)
            and new.device == ct.get_offloaded_device(module)
        ):
            with ct.disable_onloading():
                setattr(module, name, new)
        else:
            delattr(module, name)
            setattr(module, name, new)

    def add_tensor(self, model: nn.Module, tensor: str, new: Tensor, persistent: bool) -> None:
        module, name = self._placed_owner(model, tensor)
        _place(model, tensor, new)
        if isinstance(new, nn.Parameter):
            setattr(module, name, new)
        else:
            module.register_buffer(name, new, persistent)

    def _placed_owner(self, model: nn.Module, path: str) -> tuple[nn.Module, str]:
        module, name = owner(uncompiled(model), path)
        with ct.disable_onloading():
            has_parameters = any(each is not None for each in module._parameters.values())
        if module in self._imported and not (is_cached(module) and has_parameters):
            self.unpromised("a conversion keeps no placement for a module without parameters")
        elif module in self._passed_over and not is_cached(module):
            self.unpromised("`dispatch_model` gives no device to a module without tensors")
        return module, name

    def delete_tensor(self, model: nn.Module, tensor: str) -> None:
        module, name = owner(uncompiled(model), tensor)
        with habits.deleting(model, module, name):
            delattr(module, name)

    def set_none(self, model: nn.Module, tensor: str) -> None:
        setattr(*owner(uncompiled(model), tensor), None)

    def add_module(self, model: nn.Module, module: str, new: nn.Module) -> None:
        parent, name = self._placed_owner(model, module)
        if not is_cached(parent):
            new.to(plain_device(model, module))
        self._on_host.update(new.modules() if parent in self._on_host else ())
        _register(parent, name, new, self._adding.get("via"))

    def delete_module(self, model: nn.Module, module: str) -> None:
        parent, name = owner(uncompiled(model), module)
        delattr(parent, name)


def _place(model: nn.Module, path: str, new: Tensor) -> None:
    """A cache places what it is given. In a plain module, that is the user's job."""
    if not is_cached(owner(model, path)[0]):
        new.data = new.data.to(plain_device(model, path))


def _register(parent: nn.Module, name: str, module: nn.Module, via: str | None) -> None:
    """Registers one level after another, as the library offloads only the module that it is given."""
    if via and is_cached(parent):
        _offload_like(parent, module, via)
        parent.register_module(name, module)
    else:
        ct.register_offload_module(parent, name, module)
    for child_name, child in list(module.named_children()):
        _register(module, child_name, child, via)


def _offload_like(parent: nn.Module, module: nn.Module, via: str) -> None:
    if via == "get_cache_init_kwargs":
        # The parent's own settings must win over these.
        fallback = {"onload_device": torch.device("cpu"), "offload_device": torch.device("cpu")}
        ct.offload_module(module, **ct.get_cache_init_kwargs(parent, default=fallback))
    else:
        runs, rests = ct.get_execution_device(parent), ct.get_offloaded_device(parent)
        ct.offload_module(module, runs, rests, **ct.get_cache_kwargs(parent))
