"""Group offloading in diffusers, from release 0.34.0."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import diffusers
import torch
from diffusers.hooks import HookRegistry, ModelHook, apply_group_offloading
from safetensors import safe_open
from torch import Tensor, nn

from offcheck import Adapter, Declined, Layout, Stored, Tier, UserHook
from offcheck.adapters.diffusers.generated import GENERATED
from offcheck.adapters.diffusers.real import WAYS
from offcheck.adapters.trees import NOT_ON_COMPILED, decline_compiled, lineage, owner
from offcheck.networks.modules import program_of

_HOOK_NAME = "group_offloading"
# The smallest group in which the order of its blocks matters.
_BLOCKS_PER_GROUP = 2


class Diffusers(Adapter):
    """There is no device map and no update, and `save_pretrained` is only for diffusers' own models."""

    name = "diffusers"
    version = diffusers.__version__
    packages: Collection[str] = ("diffusers", "accelerate")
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
        "accepts-valid",
        "round-trip.state",
        "clean-removal",
        "bounded-memory.leak",
    )
    # Undocumented: a group stays loaded after an error.
    advisories: Collection[str] = ("recovers.forward", "recovers.memory", "recovers.next-step")
    # Its documentation uses one folder for two models, and offloads each part of a pipeline alone.
    accepts: Collection[str] = (
        "ancestor-hook",
        "offloaded-buffers",
        "partial-offload",
        "hook-before",
        "hook-then-offload",
        "shared-folder",
        "forward-fault",
    )
    # Weights are loaded only by calling their module, and a new hook always runs first. Inputs are
    # moved by accelerate, so what that does to a `defaultdict` is no fault of this library's.
    rejects: Collection[str] = ("child-read", "hook-after", "defaultdict-io")
    # Only a forward reads the disk: `state_dict` does not, and nothing public ends group offloading.
    _departures: ClassVar = {"disk-read-back": ("read-state", "save", "remove"), **NOT_ON_COMPILED}
    _ways = WAYS
    generated_models = GENERATED

    _groups: Mapping[int, list[Any]]
    """While a model is being inspected: the groups of each tensor, by its id."""

    @contextmanager
    def inspecting(self, model: nn.Module) -> Iterator[None]:
        self._groups = groups = defaultdict(list)
        for group in filter(None, map(_group_of, model.modules())):
            for tensor in _tensors_of(group):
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
        nearest = (_group_of(module) for module, _ in lineage(model, tensor))
        group = next((each for each in nearest if each in groups), groups[0])
        if group.offload_to_disk_path:
            return Stored("disk", lambda: _read(group, slot), lambda: None if slot.is_cpu else slot)
        # In memory there is no store beside the slot, so what was left on a device is resident.
        return Stored("cpu", lambda: slot, lambda: None) if slot.is_cpu else None

    def offload(self, model: nn.Module, module: str, to: Tier, device: torch.device, layout: Layout) -> None:
        decline_compiled(model)
        part = model.get_submodule(module)
        options: dict[str, Any] = {"offload_type": "leaf_level"}
        if any(type(each).__name__ in layout.preload for each in part.modules()):
            if _calls_a_group_out_of_turn(part):
                self.unpromised("a group is consecutive blocks, which are to be called once each, in order")
            options = {"offload_type": "block_level", "num_blocks_per_group": _BLOCKS_PER_GROUP}
        if to == "disk":
            options["offload_to_disk_path"] = str(layout.folder)
        apply_group_offloading(part, onload_device=device, offload_device=torch.device("cpu"), **options)

    def remove(self, model: nn.Module) -> None:
        decline_compiled(model)
        self._before_reading_back(model)
        HookRegistry.check_if_exists_or_initialize(model).remove_hook(_HOOK_NAME, recurse=True)
        model.to("cpu")

    def read_state(self, model: nn.Module) -> Mapping[str, Tensor]:
        self._before_reading_back(model)
        return model.state_dict()

    def _before_reading_back(self, model: nn.Module) -> None:
        if any(group.offload_to_disk_path for group in filter(None, map(_group_of, model.modules()))):
            self.unpromised("only a forward is documented to read what is on disk")

    def add_hook(self, model: nn.Module, module: str, hook: UserHook, before: bool) -> None:
        registry = HookRegistry.check_if_exists_or_initialize(model.get_submodule(module))
        if registry.hooks and not before:
            raise Declined("a new hook always runs before those that are there")
        # The library's own hooks come in both styles, so each gets used.
        style = _ReplacingForward if hook.number % 2 else _BeforeForward
        registry.register_hook(style(hook), f"user_{hook.number}")

    def remove_hook(self, model: nn.Module, module: str, number: int) -> None:
        registry = HookRegistry.check_if_exists_or_initialize(model.get_submodule(module))
        registry.remove_hook(f"user_{number}", recurse=False)


class _UsersHook(ModelHook):  # type: ignore[misc]
    def __init__(self, hook: UserHook) -> None:
        super().__init__()
        self.hook = hook


class _BeforeForward(_UsersHook):
    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return self.hook(args, kwargs)


class _ReplacingForward(_UsersHook):
    def new_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self.hook(args, kwargs)
        return self.fn_ref.original_forward(*args, **kwargs)


def _calls_a_group_out_of_turn(module: nn.Module) -> bool:
    """Whether the blocks of some group are called otherwise than all in turn, any number of times."""
    calls = program_of(module).calls or []
    for name, blocks in module.named_children():
        called = [call.split(".")[1] for call in calls if call.startswith(f"{name}.")]
        names = list(blocks._modules) if isinstance(blocks, nn.ModuleList) else []
        for start in range(0, len(names), _BLOCKS_PER_GROUP):
            group = names[start : start + _BLOCKS_PER_GROUP]
            turns = [each for each in called if each in group]
            if turns != group * (len(turns) // len(group)):
                return True
    return False


def _group_of(module: nn.Module) -> Any:
    registry = vars(module).get("_diffusers_hook")
    hook = registry and registry.get_hook(_HOOK_NAME)
    return hook and hook.group


def _tensors_of(group: Any) -> Iterator[Tensor]:
    if group.offload_to_disk_path:
        yield from group.tensor_to_key
        return
    yield from (*group.parameters, *group.buffers)
    for module in group.modules:
        yield from (*module.parameters(), *module.buffers())


def _read(group: Any, slot: Tensor) -> Tensor:
    with safe_open(group.safetensors_file_path, framework="pt") as file:
        value: Tensor = file.get_tensor(group.tensor_to_key[slot])
    return value
