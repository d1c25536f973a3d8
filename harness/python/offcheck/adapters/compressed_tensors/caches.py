"""compressed-tensors from release 0.14, where a module's tensors are a cache that loads on every read."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import compressed_tensors
import torch
from compressed_tensors import offload as ct
from compressed_tensors.offload.cache.disk import DiskCache
from torch import nn

from offcheck import DeviceMap, Layout, Options, Target, Tier, UserHook
from offcheck.adapters import torch_hooks
from offcheck.adapters.compressed_tensors import forwards, habits, maps, placing
from offcheck.adapters.compressed_tensors.real import GENERATED, PLACERS
from offcheck.adapters.compressed_tensors.stores import HAS_ACCELERATE, is_cached, uncompiled
from offcheck.adapters.compressed_tensors.structure import Structure
from offcheck.adapters.trees import (
    COSTS,
    decline_compiled,
    own_tensors,
    shared_modules,
    takes,
    target_of,
    ties,
)

if HAS_ACCELERATE:
    from offcheck.adapters.compressed_tensors import conversion

# Earlier releases patch only the classes that the caller has imported. Trees load from transformers 5 on.
CAN_LOAD = (
    HAS_ACCELERATE
    and takes(ct.load_offloaded_model, "model_class")
    and find_spec("transformers.core_model_loading") is not None
)
if CAN_LOAD:
    from offcheck.adapters.compressed_tensors import loading


class CompressedTensors(Structure):
    name = "compressed-tensors"
    version = compressed_tensors.__version__
    packages: Collection[str] = ("compressed_tensors", "accelerate")
    offloading_code: Collection[str] = (
        "compressed_tensors/offload/*",
        "compressed_tensors/distributed/*",
        "!*.__repr__",
    )
    ranks = True
    generated_models = GENERATED
    placers = PLACERS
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
        "bounded-memory.shared",
        "bounded-memory.shared-freed",
        *(["round-trip.loaded", "round-trip.untouched"] if CAN_LOAD else []),
    )
    # There is no rollback, and nothing is said about what an error leaves behind. It is for inference,
    # and a copy is documented to keep only a tensor's type and attributes. Removal loads each name alone.
    advisories: Collection[str] = ("recovers", "same-state.requires-grad", "clean-removal.ties", *COSTS)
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
        "default-budgets",
        "many-devices",
        "view-tie",
        *(["ancestor-hook", "edit-under-ancestor"] if HAS_ACCELERATE else []),
    )
    # - two-models: its scopes are process-wide flags, so one model's scope is open for the other too.
    # - forward-while-converted: `to_accelerate` is for saving, with `from_accelerate` before any inference.
    # - tight-budget: the planner never uses the disk, and refuses a module that fits no device.
    rejects: Collection[str] = ("two-models", "forward-while-converted", "tight-budget", "work-on-compiled")
    # It is transformers that cannot load these.
    declines: Collection[str] = tuple(
        f"load {feature}"
        for feature in (
            "shared-module",
            "buffer-tie",
            "same-module-tie",
            "overlapping-keys",
            "base-model-name",
        )
    )
    seldom: Collection[str] = (
        *(
            "load-module forward-in-scope",
            "load-module option:via=setattr",
            "tied-write disk-tie",
            "option:read_twice",
            "option:onload_tensors disk",
        ),
        *("shared-module convert", "shared-module preload", "shared-module no-split"),
        *("offload preload root-tensor", "offload preload buffer-tie"),
    )

    # docs/reference/libraries/compressed-tensors.md says what each option does.
    _spelling = Options(
        "dispatch", "offload", empty_slots=[True], devices=["strings", "no-index"], omit_folder=[True]
    )
    _probing = Options(
        "dispatch", "offload", **({"misuse": [True], "marked": [True]} if habits.CHECKED else {})
    )
    _progress = Options("dispatch", "offload", **placing.PROGRESS)
    _dispatching = Options("dispatch", via=["offload_module", "dispatch_model"])
    _offloading = Options("offload", via=["offload_module", *placing.SETTERS])
    _removing = Options("remove", onload_tensors=[False], **placing.STAGING)
    _converting = Options("convert", via=["to_accelerate_module"])
    _inferring = Options("infer-map", default_device=[torch.device("meta")])
    _planning = Options("plan", extra_memory=[64, "default"], no_split=["declared"])
    _aligning = Options("load-module", via=["align_module_device"], execution_device=["own"])
    _keeping = Options(
        "keep-loaded",
        **({"via": ["disk_load_context", "both"]} if hasattr(ct, "disk_load_context") else {}),
        **({"read_twice": [True]} if habits.CHECKED else {}),
    )
    _hooking = Options("add-hook", via=["register_forward_pre_hook", "unwrap_offload_forward"])

    def before_forward(self, model: nn.Module) -> None:
        if self._module_scopes:
            self.unpromised("a scope that loads one module keeps all that a forward loads", "bounded-memory")
        if any(hasattr(module, "_hf_hook") for module in model.modules()):
            self.unpromised("`to_accelerate` is for saving, with `from_accelerate` before any inference")

    def dispatch(
        self, model: nn.Module, device_map: DeviceMap, main: torch.device, force: bool, layout: Layout
    ) -> None:
        self._note_ties(model)
        placing.make_plain(model)
        self._dispatch(model, maps.per_module(model, device_map, main), layout, self._dispatching.get("via"))

    def offload(self, model: nn.Module, module: str, to: Tier, device: torch.device, layout: Layout) -> None:
        decline_compiled(model)
        self._note_ties(model)
        part = model.get_submodule(module)
        placing.make_plain(part)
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
            pairs = {name: (device, rests) for name, _ in part.named_modules()}
            self._dispatch(part, pairs, layout, self._offloading.get("via"))

    def _dispatch(self, model: nn.Module, pairs: maps.Pairs, layout: Layout, via: str | None) -> None:
        self._note_copied_ties(model, {each: pairs[name][1] for name, each in model.named_modules()})
        spelling = self._spelling
        if spelling.get("empty_slots"):
            pairs = maps.with_empty_slots(model, pairs)
        pairs = maps.spelt(pairs, spelling.get("devices"))
        if "marked" in self._probing:
            habits.mark(model)
        if not (spelling.get("omit_folder") and placing.without_folder(model, pairs, via, **self._progress)):
            placing.place(model, pairs, via, str(layout.folder), **self._progress)
        if via == "dispatch_model":
            self._passed_over.update(it for it in model.modules() if not (is_cached(it) or own_tensors(it)))
        if "marked" in self._probing:
            self.unpromised("every parameter is read", *COSTS)
            habits.check_marks(model)
        if "misuse" in self._probing:
            habits.misuse(model)

    if CAN_LOAD:
        _loading = Options("load", device_map=["word", "planned"])

        def load(
            self,
            model: nn.Module,
            checkpoint: Path,
            device_map: DeviceMap,
            main: torch.device,
            dtype: torch.dtype | None,
            layout: Layout,
        ) -> nn.Module:
            decline_compiled(model)
            self._note_ties(model)
            loading.decline_obstacles(model, checkpoint.parent, device_map)
            self._imported.update(model.modules())
            # In memory, a tie arrives whole. On disk, each of its names may get a placeholder of its own.
            on_disk = {each for name, each in model.named_modules() if target_of(device_map, name) == "disk"}
            for module, name in (slot for tie in ties(model) for slot in tie if slot[0] in on_disk):
                self._copied_ties[module] = {name, *self._copied_ties.get(module, ())}
            # Most other spellings call transformers' planner, which has known failures of its own with ties.
            spelt, options = loading.spelt(
                device_map, main, None if ties(model) else self._loading.get("device_map")
            )
            with ct.load_offloaded_model(loading.AutoModel, **options):
                loaded: nn.Module = loading.AutoModel.from_pretrained(
                    checkpoint.parent,
                    model,
                    dtype,
                    offload_folder=str(layout.folder),
                    **loading.placing(spelt),
                )
            # The root is a new object, of a class that was made for transformers.
            loaded.__class__ = type(model)
            self._imported.add(loaded)
            if model in self._copied_ties:
                self._copied_ties[loaded] = self._copied_ties[model]
            return loaded

    def remove(self, model: nn.Module) -> None:
        decline_compiled(model)
        onload, stage = self._removing.get("onload_tensors", True), self._removing.get("stage")
        if stage:
            placing.stage(model, pin_memory=stage == "pinned")
            habits.after_staging(model, pin_memory=stage == "pinned")
        elif not onload and any(isinstance(module._parameters, DiskCache) for module in model.modules()):
            reason = "by default, `remove_dispatch` keeps tensors on the offload device, even the disk"
            self.unpromised(reason, "clean-removal.plain")
        with habits.removing(model, onload):
            ct.remove_dispatch(model, onload_tensors=onload)
        if not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
            model.to("cpu")
        self._on_host.clear()

    if HAS_ACCELERATE:

        def convert(self, model: nn.Module) -> None:
            decline_compiled(model)
            self._note_ties(model)
            if shared_modules(model):
                self.unpromised(conversion.SHARED)
            if any(map(_has_inner_tie, model.modules())):
                self.unpromised("accelerate's hooks miss the second name of a tie within a module")
            self._imported.update(model.modules())
            cached = [module for module in model.modules() if is_cached(module)]
            if any(
                self._is_resident(module) and (module._parameters or module._buffers) for module in cached
            ):
                self.unpromised("`to_accelerate` turns resident modules into offloaded ones")
            if not cached:
                habits.convert_from_accelerate(model)
            elif self._converting and not any(isinstance(each._parameters, DiskCache) for each in cached):
                conversion.convert_each(cached)
            else:
                habits.convert_to_accelerate(model)

    def infer_map(self, model: nn.Module) -> dict[str, Any]:
        return maps.resting_places(uncompiled(model), **self._inferring)

    def plan(
        self, model: nn.Module, budgets: dict[Target, int], no_split: list[str], dtype: torch.dtype | None
    ) -> dict[str, Any]:
        decline_compiled(model)
        if no_split and shared_modules(model):
            self.unpromised("a shared module is placed by one of its names", "map-valid.no-split")
        return maps.planned(
            model, budgets, no_split, self._planning.get("extra_memory", 0), "no_split" in self._planning
        )

    def usable_device(self, model: nn.Module, module: str) -> Any:
        part = uncompiled(model).get_submodule(module)
        # Reading an offloaded tensor loads it, and a scope would keep that.
        with ct.disable_onloading():
            has_only_buffers = list(part.buffers(recurse=False)) and not list(part.parameters(recurse=False))
            asks_child = has_only_buffers and list(part.parameters()) and not is_cached(part)
        if asks_child:
            why = "a module that is not offloaded is said to be where its first parameter is, even a child's"
            self.unpromised(why, "placement.answers")
        return ct.get_execution_device(part)

    @contextmanager
    def load_module(self, model: nn.Module, module: str) -> Iterator[None]:
        part = uncompiled(model).get_submodule(module)
        device = ct.get_execution_device(part) if "execution_device" in self._aligning else None
        self._module_scopes += 1
        try:
            if "via" in self._aligning:
                scope = ct.align_module_device(part, execution_device=device)
            else:
                # It is documented to take one module or several, and stored cases pass the root alone.
                scope = ct.align_modules([part] if module else part, execution_device=device)
            with scope:
                yield
        finally:
            self._module_scopes -= 1

    def keep_loaded(self, model: nn.Module) -> AbstractContextManager[object]:
        via = self._keeping.get("via")
        if not via and "read_twice" in self._keeping:
            self.unpromised("every tensor is read, and so stays loaded", "bounded-memory")
            return _keep_and_read(model)
        if via == "both":
            return _keep_files_and_tensors()
        scope: AbstractContextManager[object] = ct.disk_load_context() if via else ct.disable_offloading()
        return scope

    def add_hook(self, model: nn.Module, module: str, hook: UserHook, before: bool) -> None:
        part, via = model.get_submodule(module), self._hooking.get("via")
        # torch's hooks and partials run before any that is inside the library's wrapper, so they do not mix.
        if forwards.has_hooks(part) or (via == "unwrap_offload_forward" and not torch_hooks.has_hooks(part)):
            forwards.add(part, hook, before)
        else:
            torch_hooks.add(part, hook, before, native=via == "register_forward_pre_hook")

    def remove_hook(self, model: nn.Module, module: str, number: int) -> None:
        part = model.get_submodule(module)
        if forwards.has_hooks(part):
            forwards.remove(part, number)
        else:
            torch_hooks.remove(part, number)


@contextmanager
def _keep_files_and_tensors() -> Iterator[None]:
    with ct.disk_load_context(), ct.disable_offloading():
        yield


@contextmanager
def _keep_and_read(model: nn.Module) -> Iterator[None]:
    with ct.disable_offloading():
        habits.check_kept(model)
        yield


def _has_inner_tie(module: nn.Module) -> bool:
    with ct.disable_onloading():
        own = [*module._parameters.values(), *module._buffers.values()]
    slots = [id(slot) for slot in own if slot is not None]
    return len(set(slots)) < len(slots)
