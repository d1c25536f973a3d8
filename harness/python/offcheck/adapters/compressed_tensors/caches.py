"""compressed-tensors from release 0.14, where a module's tensors are a cache that loads on every read."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from typing import Any, ClassVar
from weakref import WeakKeyDictionary, WeakSet

import compressed_tensors
import torch
from compressed_tensors import offload as ct
from compressed_tensors.offload.cache import OffloadCache
from compressed_tensors.offload.cache.disk import DiskCache
from torch import Tensor, nn

from offcheck import Adapter, DeviceMap, Layout, Stored, Target, Tier, UserHook
from offcheck.adapters import torch_hooks
from offcheck.adapters.compressed_tensors import maps
from offcheck.adapters.compressed_tensors.real import GENERATED
from offcheck.adapters.trees import (
    NOT_ON_COMPILED,
    decline_compiled,
    owner,
    plain_device,
    shared_modules,
    takes,
    ties,
)

_QUIET = {"show_progress": False} if takes(ct.dispatch_with_map, "show_progress") else {}
_ABOUT_VALUES = ("same-state.values", "same-output.values", "clean-removal.plain")
_HAS_ACCELERATE = find_spec("accelerate") is not None
if _HAS_ACCELERATE:
    from offcheck.adapters.accelerate_store import stored_by_hook
    from offcheck.adapters.compressed_tensors import conversion


class CompressedTensors(Adapter):
    name = "compressed-tensors"
    version = compressed_tensors.__version__
    packages: Collection[str] = ("compressed_tensors", "accelerate")
    offloading_code: Collection[str] = ("compressed_tensors/offload/*", "!*.__repr__")
    generated_models = GENERATED
    # Not claimed, by design:
    # - stays-meta, placement.scope: a slot holds the stored tensor, and only a read loads it.
    # - placement.buffers, bounded-memory.host and .disk: every buffer is offloaded with the parameters.
    # - ties-hold.storage, .buffers: aliases are separate objects, so ties are judged by writes.
    # - single-device-collapse, map-valid.ties: a map names every module, and the planner ignores ties.
    # - map-valid.budgets: the planner puts whatever is left on the CPU.
    claims: Collection[str] = (
        "same-output",
        "same-state.names",
        "same-state.metadata",
        "same-state.values",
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
        "clean-removal.plain",
        "clean-removal.hooks",
        "bounded-memory.leak",
    )
    # There is no rollback, and nothing is said about what an error leaves behind. It is for inference,
    # and a copy is documented to keep only a tensor's type and attributes. Removal loads each name alone.
    advisories: Collection[str] = ("recovers", "same-state.requires-grad", "clean-removal.ties")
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
        *(["ancestor-hook", "edit-under-ancestor"] if _HAS_ACCELERATE else []),
    )
    # Its scopes are process-wide flags, so one model's scope is open for the other too.
    rejects: Collection[str] = ("two-models",)
    # - forward-while-converted: `to_accelerate` is for saving, with `from_accelerate` before any inference.
    # - tight-budget: the planner never uses the disk, and refuses a module that fits no device.
    _departures: ClassVar = {
        "forward-while-converted": ("convert",),
        "tight-budget": ("plan",),
        **NOT_ON_COMPILED,
    }

    # A cache on the CPU that also runs there is both offloaded and resident. These were asked to offload.
    _on_host: ClassVar[WeakSet[nn.Module]] = WeakSet()
    # The modules that have been through a conversion.
    _imported: ClassVar[WeakSet[nn.Module]] = WeakSet()
    # The names of the ties that offloading had to copy.
    _copied_ties: ClassVar[WeakKeyDictionary[nn.Module, set[str]]] = WeakKeyDictionary()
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
        if name in module._non_persistent_buffers_set and not _is_cached(module):
            # `to_accelerate` hands over only what is saved. The rest waits in the library's own index.
            buffer = module._buffers[name]
            if buffer in DiskCache.index:
                return Stored("disk", lambda: DiskCache(torch.device("cpu"), offload_dir=".").onload(buffer))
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
            self.unpromised("a scope that loads one module keeps all that a forward loads", "bounded-memory")
        if any(hasattr(module, "_hf_hook") for module in model.modules()):
            self.unpromised("`to_accelerate` is for saving, with `from_accelerate` before any inference")

    def dispatch(
        self, model: nn.Module, device_map: DeviceMap, main: torch.device, force: bool, layout: Layout
    ) -> None:
        _make_plain(model)
        self._dispatch(model, maps.per_module(model, device_map, main), layout)

    def offload(self, model: nn.Module, module: str, to: Tier, device: torch.device, layout: Layout) -> None:
        decline_compiled(model)
        part = model.get_submodule(module)
        _make_plain(part)
        self._on_host.update(part.modules() if to == "cpu" else ())
        rests = torch.device("cpu") if to == "cpu" else "disk"
        # Any read loads, so there is nothing to preload. That layout takes the library's other way in.
        if any(type(each).__name__ in layout.preload for each in part.modules()):
            if reason := conversion.obstacle(part):
                self.unpromised(reason)
            self._imported.update(part.modules())
            if to == "cpu":
                self._note_copied_ties(part, dict.fromkeys(part.modules(), rests))
            conversion.offload_through_accelerate(part, to, device, layout)
        else:
            self._dispatch(part, {name: (device, rests) for name, _ in part.named_modules()}, layout)

    def _dispatch(self, model: nn.Module, pairs: dict[str, tuple[Any, Any]], layout: Layout) -> None:
        self._note_copied_ties(model, {each: pairs[name][1] for name, each in model.named_modules()})
        ct.dispatch_with_map(model, pairs, str(layout.folder), **_QUIET)

    def _note_copied_ties(self, model: nn.Module, rests: dict[nn.Module, Any]) -> None:
        for tie in ties(model):
            if any(rests[module] != getattr(module, name).device for module, name in tie):
                for module, name in tie:
                    self._copied_ties[module] = {name, *self._copied_ties.get(module, ())}

    def remove(self, model: nn.Module) -> None:
        decline_compiled(model)
        # Both settings are documented, so each gets used.
        onload = len(list(model.modules())) % 2 == 1
        if not onload and any(isinstance(module._parameters, DiskCache) for module in model.modules()):
            reason = "by default, `remove_dispatch` keeps tensors on the offload device, even the disk"
            self.unpromised(reason, "clean-removal.plain")
        ct.remove_dispatch(model, onload_tensors=onload)
        if not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
            model.to("cpu")
        self._on_host.clear()

    if _HAS_ACCELERATE:

        def convert(self, model: nn.Module) -> None:
            decline_compiled(model)
            if shared_modules(model):
                self.unpromised(conversion.SHARED)
            if any(map(_has_inner_tie, model.modules())):
                self.unpromised("accelerate's hooks miss the second name of a tie within a module")
            self._imported.update(model.modules())
            cached = [module for module in model.modules() if _is_cached(module)]
            if any(
                self._is_resident(module) and (module._parameters or module._buffers) for module in cached
            ):
                self.unpromised("`to_accelerate` turns resident modules into offloaded ones")
            if cached:
                ct.to_accelerate(model)
            else:
                ct.from_accelerate(model)

    def infer_map(self, model: nn.Module) -> dict[str, Any]:
        return maps.resting_places(_uncompiled(model))

    def plan(
        self, model: nn.Module, budgets: dict[Target, int], no_split: list[str], dtype: torch.dtype | None
    ) -> dict[str, Any]:
        decline_compiled(model)
        if no_split and shared_modules(model):
            self.unpromised("a shared module is placed by one of its names", "map-valid.no-split")
        return maps.planned(model, budgets, no_split)

    def usable_device(self, model: nn.Module, module: str) -> Any:
        return ct.get_execution_device(_uncompiled(model).get_submodule(module))

    def update(self, model: nn.Module, tensor: str, value: Tensor) -> None:
        module, name = owner(_uncompiled(model), tensor)
        if name in self._copied_ties.get(module, ()):
            reason = "each module is offloaded alone, so nothing keeps a tie that has to be copied"
            self.unpromised(reason, "ties-hold.write", *_ABOUT_VALUES)
        ct.update_offload_parameter(module, name, value)

    def replace(self, model: nn.Module, tensor: str, new: nn.Parameter) -> None:
        module, name = owner(_uncompiled(model), tensor)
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
        module, name = owner(_uncompiled(model), path)
        if module in self._imported and not (_is_cached(module) and module._parameters):
            self.unpromised("a conversion keeps no placement for a module without parameters")
        return module, name

    def delete_tensor(self, model: nn.Module, tensor: str) -> None:
        delattr(*owner(_uncompiled(model), tensor))

    def set_none(self, model: nn.Module, tensor: str) -> None:
        setattr(*owner(_uncompiled(model), tensor), None)

    def add_module(self, model: nn.Module, module: str, new: nn.Module) -> None:
        parent, name = self._placed_owner(model, module)
        if not _is_cached(parent):
            new.to(plain_device(model, module))
        self._on_host.update(new.modules() if parent in self._on_host else ())
        _register(parent, name, new)

    def delete_module(self, model: nn.Module, module: str) -> None:
        parent, name = owner(_uncompiled(model), module)
        delattr(parent, name)

    @contextmanager
    def load_module(self, model: nn.Module, module: str) -> Iterator[None]:
        part = _uncompiled(model).get_submodule(module)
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


def _uncompiled(model: nn.Module) -> nn.Module:
    decline_compiled(model)
    return model


def _make_plain(model: nn.Module) -> None:
    """A map with one device leaves caches too, which the library asks to have removed before the next."""
    if any(map(_is_cached, _uncompiled(model).modules())):
        ct.remove_dispatch(model, onload_tensors=True)


def _place(model: nn.Module, path: str, new: Tensor) -> None:
    """A cache places what it is given. In a plain module, that is the user's job."""
    if not _is_cached(owner(model, path)[0]):
        new.data = new.data.to(plain_device(model, path))


def _register(parent: nn.Module, name: str, module: nn.Module) -> None:
    """Registers one level after another, as the library offloads only the module that it is given."""
    ct.register_offload_module(parent, name, module)
    for child_name, child in list(module.named_children()):
        _register(module, child_name, child)
