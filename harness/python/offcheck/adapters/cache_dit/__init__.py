"""Layerwise offload in cache-dit."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

# It logs each call, and reads this as it is imported.
os.environ.setdefault("CACHE_DIT_LOG_LEVEL", "error")

import cache_dit
import torch
from torch import Tensor, nn

from offcheck import Adapter, Declined, Layout, Options, Stored, Tier, UserHook
from offcheck.adapters import torch_hooks
from offcheck.adapters.cache_dit.pipelines import Pipeline, components_of
from offcheck.adapters.cache_dit.targets import by_default, covering, have_a_tie, is_among, run_in_turn
from offcheck.adapters.trees import (
    COSTS,
    PREFETCHING,
    all_tensors,
    calls_have_changed,
    decline_compiled,
    own_tensors,
    owner,
)

# Earlier ones have no layerwise offload.
SUPPORTED_RELEASES = {"cache-dit": ">=1.3.10"}

_CALLS = "_offcheck_calls"
_PEAK = "bounded-memory.peak"
# Prefetching this little fits in what a forward is allowed for its temporaries.
_SMALL_BUDGETS = (300, "0.5KiB")


class _Call(NamedTuple):
    """One call that offloaded a model, or a part of it. The model has a list of them."""

    source: Any
    handle: Any
    may_stay: Collection[nn.Module] = ()
    """The targets that may be on the device between forwards, besides those that are persistent."""
    note_again: Callable[[], Collection[nn.Module]] = tuple
    """Says what is not promised for the calls that the model makes now, and returns `may_stay` for them."""


class CacheDit(Adapter):
    """There is no device map, no disk and no call that edits or saves a weight."""

    name = "cache-dit"
    version = cache_dit.__version__
    offloading_code: Collection[str] = ("cache_dit/offload/*",)
    # Not claimed, by design:
    # - stays-meta: a slot keeps the host tensor.
    # - placement.buffers, bounded-memory.host: every buffer is offloaded with the parameters.
    # - bounded-memory.tie-once, loaded-tie-once: a tie is kept on the device, and not offloaded.
    claims: Collection[str] = (
        *("same-output", "same-state", "ties-hold.storage", "ties-hold.separate", "accepts-valid"),
        *("placement.parameters", "placement.execution", "round-trip.state", "clean-removal", _PEAK),
        "no-race",
        # It registers its hooks with `always_call`, so that they offload after an error too.
        *("recovers.forward", "recovers.memory", "recovers.next-step"),
    )
    advisories: Collection[str] = (
        # It unties buffers, but so does torch's `Module.to`.
        "ties-hold.buffers",
        # Tied, persistent and prefetched targets stay on the device by design. If this were only
        # `unpromised` for them, their cases would end before the first forward.
        "bounded-memory.leak",
        *COSTS,
    )
    accepts: Collection[str] = (
        *("ancestor-hook", "offloaded-buffers", "partial-offload", "reentrant-call", "forward-fault"),
        *("hook-before", "hook-then-offload", "tie-after-removal", "many-devices", "view-tie", *PREFETCHING),
    )
    # A target is loaded only by calling it.
    rejects: Collection[str] = ("child-read", "disk", "work-on-compiled")

    tuning = Options(
        "offload",
        non_blocking=[True],
        eager_offload=[False],
        async_transfer=[True],
        transfer_buckets=[2, 5],
        prefetch_limit=[True],
        max_copy_streams=[1, 3],
        max_inflight_prefetch_bytes=[*_SMALL_BUDGETS, "1GiB"],
        persistent_buckets=[1, 2],
        persistent_bins=[2],
    ).for_streams("async_transfer", "transfer_buckets", "max_copy_streams")
    route = Options(
        "offload",
        via=["layerwise_cpu_offload"],
        source=["pipeline", "block-adapter"],
        select=["module_names", "module_filter"],
        onload_device=["default"],
        output_device=["cpu", "onload"],
        mode=["eval"],
    )
    removal = Options("remove", via=["handle"], offload=[False])

    _targeted: Collection[Tensor] = ()
    """While a model is being inspected: the slots in and below its targets."""
    _mirrors: Mapping[Tensor, Tensor] = {}
    """The host's copy of each slot that may be on the device between forwards."""

    @contextmanager
    def inspecting(self, model: nn.Module) -> Iterator[None]:
        targets = _targets_in(model)
        self._targeted = set(all_tensors(*(target.module for target in targets)))
        may_stay = {each for call in vars(model).get(_CALLS, ()) for each in call.may_stay}
        self._mirrors = {
            getattr(target.module, state.name): state.cpu_tensor
            for target in targets
            if target.persistent or target.module in may_stay
            for state in target.tensor_states
        }
        try:
            yield
        finally:
            self._targeted, self._mirrors = (), {}

    def stored(self, model: nn.Module, tensor: str) -> Stored | None:
        slot = getattr(*owner(model, tensor))
        if (mirror := self._mirrors.get(slot)) is not None:
            return Stored("cpu", lambda: mirror)
        # Between calls the slot is the store, so anything else that was left on a device is resident.
        return Stored("cpu", lambda: slot, lambda: None) if slot.is_cpu and slot in self._targeted else None

    def offload(self, model: nn.Module, module: str, to: Tier, device: torch.device, layout: Layout) -> None:
        if to == "disk":
            raise Declined("it cannot offload to disk")
        if not torch.cuda.is_available():
            raise Declined("it keeps what it offloads in pinned memory, which takes an accelerator")
        decline_compiled(model)
        part = model.get_submodule(module)
        source, selection, targets = self._selection(model, part, layout.preload)
        arguments = {**selection, **self._devices(device, whole=part is model), **self.tuning}
        if device.type == "cpu":
            # Streams are for CUDA, as it documents.
            arguments.pop("async_transfer", None)

        def note() -> Collection[nn.Module]:
            reason = _reason_to_stay(model, targets, arguments)
            self._note_unpromised(part, targets, arguments, reason)
            return targets if reason else ()

        may_stay = note()
        starts_on = {each.device for each in (*part.parameters(), *part.buffers()) if each.is_cuda}
        if "mode" in self.route:
            model.eval()
        if "via" in self.route:
            handle = cache_dit.layerwise_cpu_offload(source, **arguments)
        else:
            handle = cache_dit.layerwise_offload(source, **arguments)
        if "non_blocking" in arguments:
            # Whoever asks for that must wait for the copies to the host, before another device reads them.
            for other in starts_on - {device}:
                torch.cuda.synchronize(other)
        vars(model).setdefault(_CALLS, []).append(_Call(source, handle, may_stay, note))

    def before_forward(self, model: nn.Module) -> None:
        calls = vars(model).get(_CALLS, [])
        if calls and calls_have_changed(model):
            calls[:] = [call._replace(may_stay=call.may_stay or call.note_again()) for call in calls]

    def _selection(
        self, model: nn.Module, part: nn.Module, preload: list[str]
    ) -> tuple[Any, dict[str, Any], list[nn.Module]]:
        """What to give the library, the arguments that select from it, and the targets that it should get."""
        kind, select = self.route.get("source"), self.route.get("select")
        roots = components_of(part) if kind else {"": part}
        defaults = [by_default(root) for root in roots.values()]
        has_blocks = any(type(each).__name__ in preload for each in part.modules())
        source: Any
        # The default selection takes no block, and it is an error if it finds no leaf.
        if has_blocks or not all(defaults) or (select and not kind):
            source, targets = model, covering(part, preload)
            names = [name for name, each in model.named_modules() if each in targets]
            select = select or "module_names"
        else:
            source, targets, names = part, [each for found in defaults for each in found], list(roots)
            if kind == "pipeline":
                source = Pipeline(**roots)
            elif kind == "block-adapter":
                parts = list(roots.values())
                source = cache_dit.BlockAdapter(transformer=parts if len(parts) > 1 else parts[0])
                # Its list of transformers has no names to select by.
                select = None
        if select == "module_filter":
            return source, {select: partial(is_among, names)}, targets
        return source, {select: names} if select else {}, targets

    def _devices(self, device: torch.device, whole: bool) -> dict[str, torch.device]:
        devices = {"onload_device": device}
        if "onload_device" in self.route and device == torch.device("cuda:0"):
            devices = {}
        if output := self.route.get("output_device"):
            # What follows a part is on the device, and needs its input there.
            devices["output_device"] = torch.device("cpu") if output == "cpu" and whole else device
        return devices

    def _note_unpromised(
        self, part: nn.Module, targets: list[nn.Module], arguments: dict[str, Any], may_stay: str | None
    ) -> None:
        selected = {each for target in targets for each in target.modules()}
        if any(own_tensors(each) for each in part.modules() if each not in selected):
            self.unpromised("by default, only leaves are offloaded", "placement.parameters", _PEAK)
        if have_a_tie(targets):
            self.unpromised("the first target that has a tie is made persistent", _PEAK)
        if may_stay or "persistent_buckets" in arguments:
            reason = may_stay or "persistent targets stay on the device"
            # The tensors of a target's children have no copy on the host.
            has_blocks = any(own_tensors(each) for each in selected if each not in targets)
            self.unpromised(reason, _PEAK, *(["placement.parameters"] if has_blocks else []))
        if may_stay or "async_transfer" in arguments:
            reason = may_stay or "a prefetched target stays on the device until it has run"
            self.unpromised(reason, "recovers.forward", "recovers.memory")
        if "non_blocking" in arguments:
            self.unpromised(
                "whoever asks for non-blocking copies to the host must wait for them", "no-race.host"
            )
        budget = arguments.get("max_inflight_prefetch_bytes")
        if "async_transfer" in arguments and budget not in _SMALL_BUDGETS:
            self.unpromised("later targets are loaded ahead of their turn", _PEAK)

    def remove(self, model: nn.Module) -> None:
        decline_compiled(model)
        arguments = {name: value for name, value in self.removal.items() if name != "via"}
        targeted = {each for target in _targets_in(model) for each in target.module.modules()}
        for call in vars(model).pop(_CALLS, [_Call(model, None)]):
            if call.handle is not None and "via" in self.removal:
                call.handle.remove(**arguments)
            else:
                cache_dit.remove_layerwise_offload(call.source, **arguments)
        # What the library is to move back is left to it, so that its failure shows.
        others = (t for each in model.modules() if each not in targeted for t in own_tensors(each).values())
        if "offload" in arguments or not all(each.is_cpu for each in others):
            model.to("cpu")

    def read_state(self, model: nn.Module) -> Mapping[str, Tensor]:
        return model.state_dict()

    def add_hook(self, model: nn.Module, module: str, hook: UserHook, before: bool) -> None:
        torch_hooks.add(model.get_submodule(module), hook, before)

    def remove_hook(self, model: nn.Module, module: str, number: int) -> None:
        torch_hooks.remove(model.get_submodule(module), number)


def _reason_to_stay(model: nn.Module, targets: list[nn.Module], arguments: dict[str, Any]) -> str | None:
    """Why any of the targets may be on a device between forwards, if one may."""
    if "eager_offload" in arguments and not all(each.is_cpu for each in all_tensors(*targets)):
        return "without `eager_offload`, a target is first offloaded once it has run"
    if "async_transfer" in arguments and not run_in_turn(model, targets):
        return "targets are prefetched in their order, and stay on the device until they have run"
    return None


def _targets_in(model: nn.Module) -> list[Any]:
    """The library's records of its targets, whichever modules it was given as roots."""
    handles = (each for root in model.modules() for each in cache_dit.get_layerwise_offload_handles(root))
    return [target for handle in handles for target in handle.targets]
