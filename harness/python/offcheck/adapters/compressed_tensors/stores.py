"""Where the caches of compressed-tensors keep a model's values."""

from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import Any, ClassVar
from weakref import WeakKeyDictionary, WeakSet

import torch
import torch.distributed as dist
from compressed_tensors import offload as ct
from compressed_tensors.offload.cache import OffloadCache
from compressed_tensors.offload.cache.disk import DiskCache
from torch import nn

from offcheck import Adapter, Stored
from offcheck.adapters.trees import decline_compiled, owner, ties

HAS_ACCELERATE = find_spec("accelerate") is not None
if HAS_ACCELERATE:
    from offcheck.adapters.accelerate_store import stored_by_hook


class Stores(Adapter):
    """The part of the adapter that only looks, and what it must remember of earlier steps."""

    # A cache on the CPU that also runs there is both offloaded and resident. These were asked to offload.
    _on_host: ClassVar[WeakSet[nn.Module]] = WeakSet()
    # The modules that have been through a conversion.
    _imported: ClassVar[WeakSet[nn.Module]] = WeakSet()
    # The modules that `dispatch_model` has left plain, as they had no tensors.
    _passed_over: ClassVar[WeakSet[nn.Module]] = WeakSet()
    # The names of the ties that offloading had to copy.
    _copied_ties: ClassVar[WeakKeyDictionary[nn.Module, set[str]]] = WeakKeyDictionary()
    # How many scopes that load one module are open.
    _module_scopes = 0
    # Once a model is placed, its ranks no longer agree on which of its tensors are one object.
    _had_ties = False

    def reset(self) -> None:
        self._had_ties = False
        DiskCache.index.clear()
        OffloadCache.keep_onloaded_values.clear()
        OffloadCache.offloading_disabled = OffloadCache.onloading_disabled = False

    def inspecting(self, model: nn.Module) -> AbstractContextManager[object]:
        scope: AbstractContextManager[object] = ct.disable_onloading()
        return scope

    def stored(self, model: nn.Module, tensor: str) -> Stored | None:
        module, name = owner(model, tensor)
        if name in module._non_persistent_buffers_set and not is_cached(module):
            # `to_accelerate` hands over only what is saved. The rest waits in the library's own index.
            buffer = module._buffers[name]
            if buffer in DiskCache.index:
                return Stored("disk", lambda: DiskCache(torch.device("cpu"), offload_dir=".").onload(buffer))
        if not is_cached(module):
            return stored_by_hook(model, tensor) if HAS_ACCELERATE else None
        cache: Any = module._parameters if name in module._parameters else module._buffers
        slot = cache.offloaded_values[name]
        loaded = OffloadCache.keep_onloaded_values.get(slot)
        if isinstance(cache, DiskCache):
            return Stored("disk", lambda: cache.onload(slot), lambda: loaded)
        return None if self._is_resident(module) else Stored("cpu", lambda: slot, lambda: loaded)

    def _is_resident(self, module: nn.Module) -> bool:
        rests, runs = str(ct.get_offloaded_device(module)), str(ct.get_execution_device(module))
        return rests != "disk" and (rests != "cpu" or (runs == "cpu" and module not in self._on_host))

    def _note_ties(self, model: nn.Module) -> None:
        """Before a step that places the model."""
        if dist.is_initialized() and not any(map(is_cached, model.modules())) and ties(model):
            self._had_ties = True

    def _note_copied_ties(self, model: nn.Module, rests: dict[nn.Module, Any]) -> None:
        def is_copied(tensor: torch.Tensor, to: Any) -> bool:
            """Shared memory takes only contiguous tensors."""
            return bool(to != tensor.device or (dist.is_initialized() and not tensor.is_contiguous()))

        # The other ranks get what the first has.
        for tie in ties(model) if is_first_rank() else ():
            if any(is_copied(getattr(module, name), rests[module]) for module, name in tie):
                for module, name in tie:
                    self._copied_ties[module] = {name, *self._copied_ties.get(module, ())}


def is_cached(module: nn.Module) -> bool:
    return isinstance(module._parameters, OffloadCache)


def is_first_rank() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def uncompiled(model: nn.Module) -> nn.Module:
    decline_compiled(model)
    return model
