"""compressed-tensors from release 0.14, where a module's tensors are a cache that loads on every read."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from typing import Any, ClassVar
from weakref import WeakSet

import compressed_tensors
import torch
from compressed_tensors import offload as ct
from compressed_tensors.offload.cache import OffloadCache
from compressed_tensors.offload.cache.disk import DiskCache
from torch import Tensor, nn

from offcheck import Adapter, Declined, DeviceMap, Layout, Stored, Target, Tier, UserHook
from offcheck.adapters import torch_hooks
from offcheck.adapters.compressed_tensors import maps
from offcheck.adapters.trees import decline_compiled, owner, plain_device, shared_modules, takes

_QUIET = {"show_progress": False} if takes(ct.dispatch_with_map, "show_progress") else {}
_HAS_ACCELERATE = find_spec("accelerate") is not None
if _HAS_ACCELERATE:
    from offcheck.adapters.accelerate_store import stored_by_hook
    from offcheck.adapters.compressed_tensors.conversion import offload_through_accelerate


class CompressedTensors(Adapter):
    name = "compressed-tensors"
    version = compressed_tensors.__version__
    packages: Collection[str] = ("compressed_tensors", "accelerate")
    # Not claimed, by design:
    # - stays-meta, placement.scope: a slot holds the stored tensor, and only a read loads it.
    # - placement.buffers, bounded-memory.host and .disk: every buffer is offloaded with the parameters.
    # - ties-hold.storage, .buffers: aliases are separate objects, so ties are judged by writes.
    # - single-device-collapse, map-valid.ties: a map names every module, and the planner ignores ties.
    # - map-valid.budgets: the planner puts whatever is left on the CPU.
    claims: Collection[str] = (
        "same-output",
        "same-state",
        "ties-hold.write",
        "ties-hold.separate",
        "placement.parameters",
        "placement.execution",
        "placement.answers",
        "accepts-valid",
        "map-valid.covers",
        "map-valid.no-split",
        "map-valid.matches",
        "map-valid.runs",
        "clean-removal",
        "bounded-memory.leak",
    )
    # There is no rollback, and nothing is said about what an error leaves behind.
    advisories: Collection[str] = ("recovers",)
    accepts: Collection[str] = (
        "tied-write",
        "offloaded-buffers",
        "partial-offload",
        "forced-hooks",
        "overlapping-keys",
        "hook-before",
        "hook-then-offload",
        "nested-scope",
        "forward-in-scope",
        "write-in-scope",
        "forward-fault",
        *(["ancestor-hook"] if _HAS_ACCELERATE else []),
    )
    # Its scopes are process-wide flags, so one model's scope is open for the other too.
    rejects: Collection[str] = ("two-models",)

    # A cache on the CPU that also runs there is both offloaded and resident. These were asked to offload.
    _on_host: ClassVar[WeakSet[nn.Module]] = WeakSet()
    # The modules that have been through a conversion.
    _imported: ClassVar[WeakSet[nn.Module]] = WeakSet()
    _module_scopes = 0

    def reset(self) -> None:
        DiskCache.index.clear()
        OffloadCache.keep_onloaded_values.clear()
        OffloadCache.offloading_disabled = OffloadCache.onloading_disabled = False

    def inspecting(self, model: nn.Module) -> AbstractContextManager[object]:
        scope: AbstractContextManager[object] = ct.disable_onloading()
        return scope

    def stored(self, model: nn.Module, tensor: str) -> Stored | None:
        module, name = owner(model, tensor)
        if not _is_cached(module):
            return stored_by_hook(model, tensor) if _HAS_ACCELERATE else None
        cache: Any = module._parameters if name in module._parameters else module._buffers
        slot = cache.offloaded_values[name]
        loaded = OffloadCache.keep_onloaded_values.get(slot)
        if isinstance(cache, DiskCache):
            return Stored("disk", lambda: cache.onload(slot), lambda: loaded)
        return None if self._is_resident(module) else Stored("cpu", lambda: slot, lambda: loaded)

    def _is_resident(self, module: nn.Module) -> bool:
        rests, runs = str(ct.get_offloaded_device(module)), str(ct.get_execution_device(module))
        return rests != "disk" and (rests != "cpu" or (runs == "cpu" and module not in self._on_host))

    def before_forward(self, model: nn.Module) -> None:
        if self._module_scopes:
            raise Declined("a scope that loads one module keeps all that a forward loads")

    def dispatch(
        self, model: nn.Module, device_map: DeviceMap, main: torch.device, force: bool, layout: Layout
    ) -> None:
        _decline_unless_plain(model)
        ct.dispatch_with_map(model, maps.per_module(model, device_map, main), str(layout.folder), **_QUIET)

    def offload(self, model: nn.Module, module: str, to: Tier, device: torch.device, layout: Layout) -> None:
        decline_compiled(model)
        part = model.get_submodule(module)
        _decline_unless_plain(part)
        self._on_host.update(part.modules() if to == "cpu" else ())
        # Any read loads, so there is nothing to preload. That layout takes the library's other way in.
        if any(type(each).__name__ in layout.preload for each in part.modules()):
            self._imported.update(part.modules())
            offload_through_accelerate(part, to, device, layout)
            return
        rests = torch.device("cpu") if to == "cpu" else "disk"
        ct.dispatch_with_map(
            part, {name: (device, rests) for name, _ in part.named_modules()}, str(layout.folder), **_QUIET
        )

    def remove(self, model: nn.Module) -> None:
        # By default, what is on disk stays meta.
        ct.remove_dispatch(_in_own_scheme(model), onload_tensors=True)
        model.to("cpu")
        self._on_host.clear()

    if _HAS_ACCELERATE:

        def convert(self, model: nn.Module) -> None:
            decline_compiled(model)
            if shared_modules(model):
                raise Declined("the library refuses to offload a module twice")
            if any(map(_has_inner_tie, model.modules())):
                raise Declined("accelerate's hooks miss the second name of a tie within a module")
            self._imported.update(model.modules())
            cached = [module for module in model.modules() if _is_cached(module)]
            if any(
                self._is_resident(module) and (module._parameters or module._buffers) for module in cached
            ):
                raise Declined("`to_accelerate` turns resident modules into offloaded ones")
            if cached:
                ct.to_accelerate(model)
            else:
                ct.from_accelerate(model)

    def infer_map(self, model: nn.Module) -> dict[str, Any]:
        return maps.resting_places(_in_own_scheme(model))

    def plan(
        self, model: nn.Module, budgets: dict[Target, int], no_split: list[str], dtype: torch.dtype | None
    ) -> dict[str, Any]:
        _decline_unless_plain(model)
        return maps.planned(model, budgets, no_split)

    def usable_device(self, model: nn.Module, module: str) -> Any:
        return ct.get_execution_device(_in_own_scheme(model).get_submodule(module))

    def update(self, model: nn.Module, tensor: str, value: Tensor) -> None:
        ct.update_offload_parameter(*owner(_in_own_scheme(model), tensor), value)

    def replace(self, model: nn.Module, tensor: str, new: nn.Parameter) -> None:
        module, name = owner(_in_own_scheme(model), tensor)
        _place(model, tensor, new)
        # Assigning over a tensor of the same size is documented as an update in place.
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
        module, name = owner(_in_own_scheme(model), path)
        if module in self._imported and not (_is_cached(module) and module._parameters):
            raise Declined("a conversion keeps no placement for a module without parameters")
        return module, name

    def delete_tensor(self, model: nn.Module, tensor: str) -> None:
        delattr(*owner(_in_own_scheme(model), tensor))

    def set_none(self, model: nn.Module, tensor: str) -> None:
        setattr(*owner(_in_own_scheme(model), tensor), None)

    def add_module(self, model: nn.Module, module: str, new: nn.Module) -> None:
        parent, name = self._placed_owner(model, module)
        if shared_modules(new):
            raise Declined("the library refuses to offload a module twice")
        decline_compiled(new)
        if not _is_cached(parent):
            new.to(plain_device(model, module))
        self._on_host.update(new.modules() if parent in self._on_host else ())
        _register(parent, name, new)

    def delete_module(self, model: nn.Module, module: str) -> None:
        parent, name = owner(_in_own_scheme(model), module)
        delattr(parent, name)

    @contextmanager
    def load_module(self, model: nn.Module, module: str) -> Iterator[None]:
        part = _in_own_scheme(model).get_submodule(module)
        self._module_scopes += 1
        try:
            # It is documented to take a module or a list of them, so each spelling gets used.
            with ct.align_modules([part] if module else part):
                yield
        finally:
            self._module_scopes -= 1

    def keep_loaded(self, model: nn.Module) -> AbstractContextManager[object]:
        scope: AbstractContextManager[object] = ct.disable_offloading()
        return scope

    def add_hook(self, model: nn.Module, module: str, hook: UserHook, before: bool) -> None:
        torch_hooks.add(model.get_submodule(module), hook, before)

    def remove_hook(self, model: nn.Module, module: str, number: int) -> None:
        torch_hooks.remove(model.get_submodule(module), number)


def _is_cached(module: nn.Module) -> bool:
    return isinstance(module._parameters, OffloadCache)


def _has_inner_tie(module: nn.Module) -> bool:
    with ct.disable_onloading():
        own = [*module._parameters.values(), *module._buffers.values()]
    slots = [id(slot) for slot in own if slot is not None]
    return len(set(slots)) < len(slots)


def _in_own_scheme(model: nn.Module) -> nn.Module:
    decline_compiled(model)
    if any(hasattr(module, "_hf_hook") for module in model.modules()):
        raise Declined("after `to_accelerate`, the model is accelerate's until it is converted back")
    return model


def _decline_unless_plain(model: nn.Module) -> None:
    if any(map(_is_cached, _in_own_scheme(model).modules())):
        raise Declined("the library refuses to offload a module twice")


def _place(model: nn.Module, path: str, new: Tensor) -> None:
    """A cache places what it is given. In a plain module, that is the user's job."""
    if not _is_cached(owner(model, path)[0]):
        new.data = new.data.to(plain_device(model, path))


def _register(parent: nn.Module, name: str, module: nn.Module) -> None:
    """Registers one level after another, as the library offloads only the module that it is given."""
    ct.register_offload_module(parent, name, module)
    for child_name, child in list(module.named_children()):
        _register(module, child_name, child)
