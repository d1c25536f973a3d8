"""Group offloading in diffusers."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import diffusers
import torch
from diffusers.hooks import HookRegistry, apply_group_offloading
from diffusers.utils import USE_PEFT_BACKEND, torch_utils
from torch import Tensor, nn

from offcheck import Adapter, Declined, Layout, Options, Step, Stored, Target, Tier, UserHook
from offcheck.adapters.diffusers.arguments import VALUES, arguments_for
from offcheck.adapters.diffusers.generated import GENERATED
from offcheck.adapters.diffusers.groups import (
    HOOK_NAME,
    calls_a_group_out_of_turn,
    devices_of,
    group_of,
    hook_of,
    read_from_disk,
    tensors_of,
)
from offcheck.adapters.diffusers.lora_steps import STEPS
from offcheck.adapters.diffusers.real import LOADERS, PLACERS, WAYS
from offcheck.adapters.diffusers.user_hooks import (
    STYLES,
    BeforeForward,
    EditingModule,
    ReplacingForward,
    Stateful,
)
from offcheck.adapters.trees import (
    COSTS,
    PREFETCHING,
    calls_have_changed,
    decline_compiled,
    lineage,
    owner,
)

try:
    from diffusers.models.modeling_utils import get_parameter_device

    from offcheck.adapters.diffusers import lora
except NameError:
    # Old releases cannot import their models beside a recent torchao, but their hooks still work.
    _HAS_MODELS = False
else:
    _HAS_MODELS = True

# Earlier ones cannot offload a group to disk, and keep their groups in another way.
SUPPORTED_RELEASES = {"diffusers": ">=0.34.0"}

# With a stream, these learn the order of the groups in the first forward.
_PREFETCH_HOOK_NAMES = ("layer_execution_tracker", "lazy_prefetch_group_offloading")
_IN_TURN = "a group is consecutive blocks, which are to be called once each, in order"


class Diffusers(Adapter):
    """There is no device map and no update, and `save_pretrained` is only for diffusers' own models."""

    name = "diffusers"
    version = diffusers.__version__
    # A LoRA's layers are peft's, and an error there has one site, whichever model called them.
    packages: Collection[str] = ("diffusers", "accelerate", *["peft"] * USE_PEFT_BACKEND)
    offloading_code: Collection[str] = (
        *("diffusers/hooks/group_offloading.py", "diffusers/hooks/hooks.py", "!*.__repr__"),
    )
    # Not claimed, by design:
    # - stays-meta, bounded-memory.host: a slot keeps a host tensor, uninitialised if the value is on disk.
    # - placement.buffers, bounded-memory.disk: every buffer is offloaded with the parameters.
    # - bounded-memory.peak: a group is loaded whole, whichever of its modules is running.
    claims: Collection[str] = (
        "same-output",
        "same-state",
        "ties-hold.storage",
        "ties-hold.separate",
        "placement.parameters",
        "placement.execution",
        "placement.answers",
        "accepts-valid",
        "round-trip.state",
        "clean-removal",
        "bounded-memory.leak",
        "no-race",
    )
    # Undocumented: a group stays loaded after an error.
    advisories: Collection[str] = ("recovers.forward", "recovers.memory", "recovers.next-step", *COSTS)
    # Its documentation uses one folder for two models, and offloads each part of a pipeline alone.
    accepts: Collection[str] = (
        "ancestor-hook",
        "offloaded-buffers",
        "partial-offload",
        "hook-before",
        "hook-then-offload",
        "shared-folder",
        "forward-fault",
        "scattered",
        "many-devices",
        "view-tie",
        *PREFETCHING,
    )
    # Weights are loaded only by calling their module, and a new hook always runs first. Inputs are
    # moved by accelerate, so what that does to a `defaultdict` is no fault of this library's.
    # Only a forward reads the disk: `state_dict` does not, and nothing public ends group offloading.
    rejects: Collection[str] = (
        "child-read",
        "hook-after",
        "defaultdict-io",
        "disk-read-back",
        "work-on-compiled",
    )
    ways = WAYS
    loaders = LOADERS
    placers = PLACERS
    own_steps: Collection[Step] = STEPS if USE_PEFT_BACKEND else ()
    generated_models = GENERATED

    _offloading = Options(
        "offload", **VALUES, **({"lora": ["unloaded"]} if _HAS_MODELS and USE_PEFT_BACKEND else {})
    ).for_streams("use_stream", "record_stream", "low_cpu_mem_usage", "non_blocking")
    _hooking = Options("add-hook", style=STYLES)
    _unhooking = Options("remove-hook", recurse=[True])
    if hasattr(torch_utils, "get_module_execution_device"):
        _asking = Options("usable-device", via=["get_module_execution_device"])

    _groups: Mapping[int, list[Any]]
    """While a model is being inspected: the groups of each tensor, by its id."""

    @contextmanager
    def inspecting(self, model: nn.Module) -> Iterator[None]:
        self._groups = groups = defaultdict(list)
        for group in filter(None, map(group_of, model.modules())):
            for tensor in tensors_of(group):
                groups[id(tensor)].append(group)
        try:
            yield
        finally:
            self._groups = {}

    def stored(self, model: nn.Module, tensor: str) -> Stored | None:
        slot = getattr(*owner(model, tensor))
        groups = self._groups[id(slot)]
        if not groups:
            return None
        # A tie is in several groups, each with a file of its own. A name is loaded from the nearest.
        nearest = (group_of(module) for module, _ in lineage(model, tensor))
        group = next((each for each in nearest if each in groups), groups[0])
        if group.offload_to_disk_path:
            return Stored("disk", lambda: read_from_disk(group, slot), lambda: None if slot.is_cpu else slot)
        # In memory there is no store beside the slot, so what was left on a device is resident.
        return Stored("cpu", lambda: slot, lambda: None) if slot.is_cpu else None

    def offload(self, model: nn.Module, module: str, to: Tier, device: torch.device, layout: Layout) -> None:
        decline_compiled(model)
        part = model.get_submodule(module)
        arguments = arguments_for(part, to, device, layout, self._offloading)
        # A stream makes each block a group.
        size = 1 if "use_stream" in arguments else arguments.get("num_blocks_per_group", 1)
        if calls_a_group_out_of_turn(part, size, arguments.get("block_modules", ())):
            self.unpromised(_IN_TURN)
        has_lora = "lora" in self._offloading and lora.add(part)
        if has_lora:
            self.unpromised("the LoRA has weights of its own to make and move", "bounded-memory.moved")
        apply_group_offloading(part, **arguments)
        if has_lora:
            lora.unload(part)

    def before_forward(self, model: nn.Module) -> None:
        if not calls_have_changed(model):
            return
        groups = list(filter(None, map(group_of, model.modules())))
        if any(group.offload_leader in group.modules[1:] for group in groups):
            self.unpromised(_IN_TURN)
        # The group of a block module has no stream of its own, and is prefetched all the same.
        if any(group.stream or not group.onload_self for group in groups):
            reason = "groups are prefetched in the order of the first forward, and stay until they have run"
            self.unpromised(reason, "placement.parameters", "bounded-memory.leak")

    if _HAS_MODELS:

        def usable_device(self, model: nn.Module, module: str) -> Target | torch.device:
            if len(devices_of(model)) > 1:
                self.unpromised(
                    "the answer is for a whole model that runs on one device", "placement.answers"
                )
            by_default = not getattr(self, "_asking", None)
            ask = get_parameter_device if by_default else torch_utils.get_module_execution_device
            return ask(model)  # type: ignore[no-any-return]

    def remove(self, model: nn.Module) -> None:
        decline_compiled(model)
        self._before_reading_back(model)
        registry = HookRegistry.check_if_exists_or_initialize(model)
        for name in (HOOK_NAME, *_PREFETCH_HOOK_NAMES):
            if any(hook_of(each, name) for each in model.modules()):
                registry.remove_hook(name, recurse=True)
        model.to("cpu")

    def read_state(self, model: nn.Module) -> Mapping[str, Tensor]:
        self._before_reading_back(model)
        return model.state_dict()

    def _before_reading_back(self, model: nn.Module) -> None:
        if any(group.offload_to_disk_path for group in filter(None, map(group_of, model.modules()))):
            self.unpromised("only a forward is documented to read what is on disk")

    def add_hook(self, model: nn.Module, module: str, hook: UserHook, before: bool) -> None:
        registry = HookRegistry.check_if_exists_or_initialize(model.get_submodule(module))
        if registry.hooks and not before:
            raise Declined("a new hook always runs before those that are there")
        style = self._hooking.get("style")
        if style == "stateful":
            registry.register_hook(Stateful(hook, model), f"user_{hook.number}")
            # Its docstring asks for this after any change of hooks.
            if hasattr(HookRegistry, "invalidate_child_registries_cache"):
                HookRegistry.check_if_exists_or_initialize(model).invalidate_child_registries_cache()
        else:
            classes = {None: ReplacingForward, "pre_forward": BeforeForward, "initialize_hook": EditingModule}
            registry.register_hook(classes[style](hook), f"user_{hook.number}")

    def remove_hook(self, model: nn.Module, module: str, number: int) -> None:
        if self._unhooking:
            HookRegistry.check_if_exists_or_initialize(model).remove_hook(f"user_{number}")
        else:
            registry = HookRegistry.check_if_exists_or_initialize(model.get_submodule(module))
            registry.remove_hook(f"user_{number}", recurse=False)
