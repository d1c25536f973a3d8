"""accelerate's big-model inference."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakSet

import accelerate
import torch
from accelerate import big_modeling, hooks, utils
from accelerate.utils import modeling
from packaging.version import Version
from torch import Tensor, nn
from torch._dynamo.eval_frame import OptimizedModule

from offcheck import Adapter, Declined, DeviceMap, Layout, Stored, Target, Tier, UserHook, usual
from offcheck.adapters.accelerate import (
    aligning,
    choices,
    dispatching,
    forwards,
    habits,
    loading,
    offloading,
    planning,
)
from offcheck.adapters.accelerate.real import GENERATED, LOADERS, PLACERS
from offcheck.adapters.accelerate_store import closest_hook, is_chained, offloading_hook, stored_by_hook
from offcheck.adapters.trees import (
    COSTS,
    decline_compiled,
    has_tied_buffers,
    has_views,
    own_tensors,
    takes,
)
from offcheck.models.steps import saved_in
from offcheck.networks.containers import unpack
from offcheck.networks.modules import WIDTH, program_of

# Earlier ones have no offloading.
SUPPORTED_RELEASES = {"accelerate": ">=0.8.0"}

_PRELOADS = takes(big_modeling.dispatch_model, "preload_module_classes")
# Releases without `force_hooks` do not promise to leave a model on one device unhooked.
_FORCES = takes(big_modeling.dispatch_model, "force_hooks")
_REMOVES_RECURSIVELY = takes(hooks.remove_hook_from_module, "recurse")
_UNWRAPS_COMPILED = takes(utils.extract_model_from_parallel, "keep_torch_compile")
_UNWRAPS_INNER = takes(utils.extract_model_from_parallel, "recursive")
# Earlier releases came out before torch had an 8-bit float.
_KNOWS_FP8 = Version(accelerate.__version__).release >= (0, 24)
_COPIES = ("bounded-memory.moved", "bounded-memory.allocated")
_LOADED_ONCE = "bounded-memory.loaded-tie-once"
_INNER_COMPILED = "only a compiled wrapper around the whole model is taken out"
_CHAINED = "the helpers are documented for an AlignDevicesHook, not for one that the user put in a chain"


class Accelerate(Adapter):
    """accelerate has no way to write an offloaded tensor, so there is no update or structure edit."""

    name = "accelerate"
    version = accelerate.__version__
    packages: Collection[str] = ("accelerate",)
    offloading_code: Collection[str] = (
        *("accelerate/hooks.py", "accelerate/big_modeling.py"),
        *("accelerate/utils/offload.py", "accelerate/utils/modeling.py"),
        *("!get_mixed_precision_context_manager", "!get_grad_scaler", "!is_peft_model", "!*.__repr__"),
    )
    copies = True
    generated_models = GENERATED
    loaders = LOADERS
    placers = PLACERS
    # Not claimed, by design:
    # - single-device-collapse.planned-tight: the planner keeps room for the largest layer.
    # - clean-removal.hooks: removal takes off every hook.
    # - fails-closed.typed: every refusal is a ValueError.
    # - bounded-memory.disk-freed: the offload folder is the caller's, and is never cleaned.
    # - bounded-memory.host: a store keeps copies of the buffers that stay resident.
    claims: Collection[str] = (
        "stays-meta",
        *(["single-device-collapse.no-hooks"] if _FORCES else []),
        "same-output",
        "same-state",
        "ties-hold.storage",
        "ties-hold.separate",
        "placement.parameters",
        "placement.buffers",
        "placement.execution",
        *(["placement.answers"] if hasattr(utils, "has_offloaded_params") else []),
        *(["placement.scope"] if hasattr(utils, "align_module_device") else []),
        "accepts-valid",
        "fails-closed.refused",
        "map-valid.covers",
        "map-valid.ties",
        "map-valid.budgets",
        "map-valid.no-split",
        "map-valid.runs",
        *(
            ["round-trip.state", "round-trip.saved"]
            if hasattr(modeling, "get_state_dict_offloaded_model")
            else []
        ),
        "round-trip.loaded",
        "round-trip.untouched",
        "clean-removal.plain",
        "bounded-memory.tie-once",
        _LOADED_ONCE,
        "bounded-memory.peak",
        "bounded-memory.leak",
        "bounded-memory.disk",
    )
    # Undocumented: what an error leaves behind, tied buffers, ties once they are offloaded, and the
    # keys of a planned map.
    advisories: Collection[str] = (
        "single-device-collapse.planned",
        "recovers.forward",
        "recovers.layout",
        "recovers.memory",
        "recovers.next-step",
        "fails-closed.unchanged",
        "ties-hold.buffers",
        "clean-removal.ties",
        "round-trip.ties-once",
        *COSTS,
    )
    # Not accepted, as outside the contract: split-tie, and shared-folder (a used folder is trusted).
    # As undocumented: tensor-key, overlapping-keys, unknown-key, absent-device, foreign-dtype,
    # redispatch, hook-then-offload, graph, and anything inside a scope.
    accepts: Collection[str] = (
        "offloaded-buffers",
        "partial-offload",
        "incomplete-map",
        "default-budgets",
        "planned-cast",
        "reentrant-call",
        "forward-fault",
        "out-of-memory",
        "later-main",
        "scattered",
        "many-devices",
        "view-tie",
        *(["ancestor-hook"] if _PRELOADS else []),
        *(["forced-hooks"] if _FORCES else []),
    )
    rejects: Collection[str] = ("work-on-compiled", *([] if _KNOWS_FP8 else ["fp8"]))
    seldom: Collection[str] = (
        *("tie large-tensor offload", "tie large-tensor load", "tie large-tensor disk"),
        *(
            "reentrant-call large-tensor",
            "reentrant-call offloaded-tie",
            "load disk remove",
            "wrapper unwrap",
        ),
        *("plan view-tie", "plan buffer-tie", "buffer-tie preload", "buffer-tie tie-stored-once"),
        *("shared-module buffer plan", "shared-module buffer preload", "wrapper save"),
        *("shared-module non-persistent plan", "shared-module non-persistent preload"),
        *("shared-module large-tensor offload", "shared-module large-tensor load"),
        "option:strategy=balanced_low_0 no-first-accelerator",
    )

    _for_dispatch = choices.DISPATCH
    _for_offload = choices.OFFLOAD
    _for_load = choices.LOAD
    _for_plan = choices.PLAN
    _for_forward = choices.FORWARD
    _for_remove = choices.REMOVE
    _for_add_hook = choices.ADD_HOOK
    _for_load_module = choices.LOAD_MODULE
    _for_read_state = choices.READ_STATE
    _last_plan: planning.Plan | None = None
    _other_stage: nn.Module | None = None
    # The models whose output should come back to the device of their input.
    _returning: ClassVar[WeakSet[nn.Module]] = WeakSet()

    def reset(self) -> None:
        self._last_plan = self._other_stage = None

    def stored(self, model: nn.Module, tensor: str) -> Stored | None:
        return stored_by_hook(model, tensor)

    def before_forward(self, model: nn.Module) -> None:
        # A module that calls itself last is supported. What becomes of loaded ties is undocumented.
        reenters = any(program_of(module).reentrant for module in model.modules())
        if reenters and _large_tensors(model):
            self.unpromised("a module that calls itself is loaded again", _LOADED_ONCE)
        if reenters and any(
            getattr(offloading_hook(module), "tied_params_map", None) for module in model.modules()
        ):
            self.unpromised("nothing is documented for ties while a module calls itself")
        if forwards.applies(model, self._for_forward):
            self.unpromised("these hooks are there to move or cast all weights", *_COPIES)
            self._other_stage = forwards.hook_next_forward(model, self._for_forward)

    def after_forward(self, model: nn.Module, given: Tensor, returned: object) -> None:
        if model in self._returning and choices.SINCE_1_0 and not program_of(model).reentrant:
            usual(
                unpack(returned).device == given.device,
                "AlignDevicesHook",
                "return the output to the input's device",
            )

    def dispatch(
        self, model: nn.Module, device_map: DeviceMap, main: torch.device, force: bool, layout: Layout
    ) -> None:
        options = self._options(model, layout)
        if force and _FORCES:
            options["force_hooks"] = True
        if "disk" in device_map.values() or "state_dict" in self._for_dispatch:
            self._note_loose_ties(model)
        dispatching.dispatch(model, device_map, main, layout.folder, options, self._for_dispatch)
        self._returning.update([model] if habits.returns_to_input(model) else [])

    def offload(self, model: nn.Module, module: str, to: Tier, device: torch.device, layout: Layout) -> None:
        part = model.get_submodule(module)
        self._note_loose_ties(part)
        offloading.offload(part, to, device, layout.folder, self._options(part, layout), self._for_offload)
        self._returning.update([model] if part is model and "via" not in self._for_offload else [])

    def load(
        self,
        model: nn.Module,
        checkpoint: Path,
        device_map: DeviceMap,
        main: torch.device,
        dtype: torch.dtype | None,
        layout: Layout,
    ) -> None:
        if has_tied_buffers(model) and _lacks_a_buffer(checkpoint, model):
            self.unpromised("only parameters are documented to be tied again after a load")
        self._note_loose_ties(model)
        placement = loading.placement(model, device_map, main, dtype, self._last_plan, self._for_load)
        options = {**placement, **self._options(model, layout)}
        loading.load(model, checkpoint, device_map, dtype, layout.folder, options, self._for_load)

    def remove(self, model: nn.Module) -> None:
        decline_compiled(model)
        for hook in filter(None, map(offloading_hook, model.modules())):
            if torch.device("meta") in hook.original_devices.values():
                self.unpromised("what was loaded straight to disk stays meta when its hook is removed")
        # A dispatched model warns when it is moved, and refuses only if something is offloaded.
        first = "move_first" in self._for_remove and not any(map(offloading_hook, model.modules()))
        if first:
            model.to("cpu")
        if "submodules" in self._for_remove:
            hooks.remove_hook_from_submodules(model)
        elif _REMOVES_RECURSIVELY:
            hooks.remove_hook_from_module(model, recurse=True)
        else:
            for module in model.modules():
                hooks.remove_hook_from_module(module)
        self._returning.difference_update(model.modules())
        if choices.SINCE_1_0:
            habits.after_removal(model)
        if not first:
            model.to("cpu")

    def plan(
        self, model: nn.Module, budgets: dict[Target, int], no_split: list[str], dtype: torch.dtype | None
    ) -> DeviceMap:
        decline_compiled(model)
        if has_tied_buffers(model):
            self.unpromised("the planner promises to keep tied parameters together, but not tied buffers")
        if has_views(model):
            self.unpromised("parameters count as tied only if they are one object", "map-valid.ties")
        chosen = self._for_plan
        if "strategy" in chosen or "clean_result" in chosen:
            self.unpromised("a balanced or uncleaned map has several keys", "single-device-collapse.planned")
        if chosen.get("strategy") == "balanced_low_0" and budgets and 0 not in budgets:
            self.unpromised("`balanced_low_0` is for sparing accelerator 0, which has no budget here")
        device_map = planning.plan(model, budgets, no_split, dtype, chosen)
        limits = planning.limits(budgets, no_split, chosen)
        self._last_plan = planning.for_a_load(model, device_map, limits, dtype, chosen)
        return device_map

    def check_map(self, model: nn.Module, device_map: DeviceMap) -> None:
        modeling.check_device_map(model, device_map)

    def unwrap(self, model: nn.Module) -> Any:
        options = {"keep_torch_compile": False} if _UNWRAPS_COMPILED else {}
        inner = model._orig_mod if isinstance(model, OptimizedModule) and _UNWRAPS_COMPILED else model
        while isinstance(inner, nn.DataParallel):
            inner = inner.module
        if any(isinstance(module, OptimizedModule) for module in inner.modules()):
            self.unpromised(_INNER_COMPILED, "same-state.names")
        if any(isinstance(module, nn.DataParallel) for module in inner.modules()):
            if _UNWRAPS_INNER:
                options["recursive"] = True
            else:
                self.unpromised("this release unwraps only the root")
            if any(hasattr(each, "module") != isinstance(each, nn.DataParallel) for each in inner.modules()):
                self.unpromised("`recursive` is documented to take whatever has a `module` for a wrapper")
        return utils.extract_model_from_parallel(model, **options)

    if takes(hooks.add_hook_to_module, "append"):

        def add_hook(self, model: nn.Module, module: str, hook: UserHook, before: bool) -> None:
            part = model.get_submodule(module)
            if before and hasattr(part, "_hf_hook"):
                raise Declined("a hook can only be appended")
            added = _Appended(hook, "no_grad" in self._for_add_hook)
            if "replacing" in self._for_add_hook and not hasattr(part, "_hf_hook"):
                # The second takes the place of the first, so the hook must run once.
                hooks.add_hook_to_module(part, added)
                hooks.add_hook_to_module(part, added)
            else:
                hooks.add_hook_to_module(part, added, append=True)

    if hasattr(utils, "has_offloaded_params"):

        def is_offloaded(self, model: nn.Module, module: str) -> Any:
            return utils.has_offloaded_params(self._for_helpers(model, module, "placement.answers"))

    if hasattr(utils, "align_module_device"):

        def load_module(self, model: nn.Module, module: str) -> AbstractContextManager[object]:
            part = self._for_helpers(model, module, "placement.scope")
            hook = offloading_hook(part)
            if (
                "elsewhere_first" in self._for_load_module
                and hook
                and not (is_chained(part) or hook.tied_params_map)
            ):
                self.unpromised("the module is asked for on two devices", *_COPIES)
                aligning.visit_the_cpu(part)
            where = [aligning.runs_on(part)] if "execution_device" in self._for_load_module else []
            scope: AbstractContextManager[object] = utils.align_module_device(part, *where)
            return scope

    if hasattr(modeling, "get_state_dict_offloaded_model"):

        def read_state(self, model: nn.Module) -> Mapping[str, Tensor]:
            self._before_reading(model)
            if not any(map(offloading_hook, model.modules())):
                return model.state_dict()
            if "by_module" in self._for_read_state:
                if to_device := self._for_read_state["by_module"] == "to-device":
                    self.unpromised("the state is asked for on the device", *_COPIES)
                return aligning.read_by_module(model, to_device)
            state = dict(modeling.get_state_dict_offloaded_model(model))
            if _lacks_only_second_names(state, model):
                self.unpromised("a shared module is read for saving, so one name will do", "round-trip.state")
            return state

        def save(self, model: nn.Module, folder: Path, shard_bytes: int | None) -> None:
            self._before_reading(model)
            if isinstance(model, nn.DataParallel):
                self.unpromised("`save_model` means to drop a wrapper's prefix", "round-trip.saved")
            options = {} if shard_bytes is None else {"max_shard_size": shard_bytes}
            try:
                accelerate.Accelerator(cpu=True).save_model(model, folder, safe_serialization=True, **options)
            finally:
                # An Accelerator's state is process-wide, and would change what later steps do.
                accelerate.state.AcceleratorState._reset_state(True)
                accelerate.state.GradientState._reset_state()

    def _options(self, model: nn.Module, layout: Layout) -> dict[str, Any]:
        decline_compiled(model)
        if layout.preload and not _PRELOADS:
            raise Declined("this release has no `preload_module_classes`")
        if layout.preload and has_tied_buffers(model):
            self.unpromised("nothing is documented for tied buffers, of which a hook sees only one name")
        preload = {"preload_module_classes": layout.preload} if layout.preload else {}
        return {"offload_buffers": layout.buffers, **preload}

    def _note_loose_ties(self, model: nn.Module) -> None:
        large = _large_tensors(model)
        if len(set(large)) < len(large):
            reason = "only `dispatch_model` loads a tie once, from the model's own tensors on the CPU"
            self.unpromised(reason, _LOADED_ONCE)

    def _for_helpers(self, model: nn.Module, module: str, clause: str) -> nn.Module:
        """The module. The clause is not promised if the helpers do not say that they see its hook."""
        decline_compiled(model)
        part = model.get_submodule(module)
        found = closest_hook(model, f"{module}.*" if module else "*")
        if found and found[0] is not offloading_hook(part):
            self.unpromised("the helpers are documented for a module with a hook of its own", clause)
        elif _chained_by_user(part):
            self.unpromised(_CHAINED, clause)
        return part

    def _before_reading(self, model: nn.Module) -> None:
        decline_compiled(model)
        offloaded = [module for module in model.modules() if offloading_hook(module)]
        # The root's hook is never consulted, unless to see whether anything is offloaded at all.
        if any(_chained_by_user(each) for each in offloaded if each is not model or len(offloaded) == 1):
            self.unpromised(_CHAINED)


class _Appended(hooks.ModelHook):  # type: ignore[misc]
    def __init__(self, hook: UserHook, no_grad: bool) -> None:
        self.hook, self.no_grad = hook, no_grad

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self.hook(args, kwargs)
        return super().pre_forward(module, *args, **kwargs)


def _lacks_a_buffer(checkpoint: Path, model: nn.Module) -> bool:
    buffers = {name for name, _ in model.named_buffers(remove_duplicate=False)}
    return bool((buffers & model.state_dict().keys()) - saved_in(str(checkpoint.parent)).keys())


def _lacks_only_second_names(state: Mapping[str, Tensor], model: nn.Module) -> bool:
    first_paths = {path for path, _ in model.named_modules()}
    lacking = {name.rpartition(".")[0] for name in model.state_dict() if name not in state}
    return bool(lacking) and lacking.isdisjoint(first_paths)


def _large_tensors(model: nn.Module) -> list[Tensor]:
    """Once for each name. A second copy of a layer's weight is too small to show in a peak."""
    modules = (module for _, module in model.named_modules(remove_duplicate=False))
    return [each for module in modules for each in own_tensors(module).values() if each.numel() > WIDTH**2]


def _chained_by_user(module: nn.Module) -> bool:
    """`cpu_offload` and `disk_offload` make chains too, and those are the library's own affair."""
    return is_chained(module) and bool(program_of(module).user_hooks)
