"""transformers' `from_pretrained` with a device map, and `save_pretrained`."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.integrations import accelerate as integration

from offcheck import Adapter, Declined, DeviceMap, Layout, Step, Stored, Target, Way
from offcheck.adapters.accelerate_store import stored_by_hook
from offcheck.adapters.transformers.pretrained import (
    DECLARES_TIES,
    as_pretrained,
    from_pretrained,
    tied_names,
)
from offcheck.adapters.transformers.real import STEPS, WAYS
from offcheck.adapters.trees import with_main_first
from offcheck.models.steps import saved_in

# Earlier ones take no `dtype`.
SUPPORTED_RELEASES = {"transformers": ">=4.56.0"}

transformers.logging.disable_progress_bar()


class Transformers(Adapter):
    """A model is offloaded only as it is loaded. `docs/reference/libraries` has the claims' sources."""

    name = "transformers"
    version = transformers.__version__
    packages: Collection[str] = ("transformers", "accelerate")
    offloading_code: Collection[str] = ("transformers/integrations/accelerate.py",)
    # Not claimed, by design:
    # - same-state.requires-grad: every floating-point parameter is loaded as trainable.
    # - bounded-memory.peak: a load first allocates as much again, to warm up the allocator.
    claims: Collection[str] = (
        "accepts-valid",
        "same-output",
        "same-state.names",
        "same-state.metadata",
        "same-state.values",
        "stays-meta.parameters",
        "placement.parameters",
        "placement.execution",
        "ties-hold.storage",
        "ties-hold.separate",
        "map-valid.covers",
        "map-valid.runs",
        "round-trip.saved",
        "round-trip.loaded",
        "round-trip.untouched",
        "bounded-memory.leak",
    )
    accepts: Collection[str] = ("offloaded-buffers",)
    # Its own models tie only parameters, and hold no wrappers. What accelerate's hooks do to a
    # `defaultdict`, a tie within one module or an empty tensor is no fault of this library's.
    rejects: Collection[str] = (
        "shared-module",
        "buffer-tie",
        "wrapper",
        "work-on-compiled",
        "defaultdict-io",
        "same-module-tie",
        "zero-size",
    )

    declines: Collection[str] = ("base-model-name",)

    own_steps: Collection[Step] = STEPS
    ways: Collection[Way] = WAYS

    def stored(self, model: nn.Module, tensor: str) -> Stored | None:
        return stored_by_hook(model, tensor)

    def load(
        self,
        model: nn.Module,
        checkpoint: Path,
        device_map: DeviceMap,
        main: torch.device,
        dtype: torch.dtype | None,
        layout: Layout,
    ) -> nn.Module:
        decline_reserved_names(model)
        self._note_own_ties(model)
        if has_a_tie_with_nan(model, checkpoint.parent):
            self.unpromised("names that a checkpoint has twice are tied only if equal, which NaN never is")
        device_map = with_main_first(device_map, main)
        options = {"offload_folder": str(layout.folder), "offload_buffers": layout.buffers}
        loaded: nn.Module = from_pretrained(model, checkpoint.parent, dtype, device_map=device_map, **options)
        return loaded

    def save(self, model: nn.Module, folder: Path, shard_bytes: int | None) -> None:
        decline_reserved_names(model)
        self._note_own_ties(model)
        if not any(parameter.is_floating_point() for parameter in model.parameters()):
            self.unpromised("a model is saved with the dtype of its first floating-point parameter")
        options = {} if shard_bytes is None else {"max_shard_size": shard_bytes}
        as_pretrained(model).save_pretrained(folder, **options)

    def _note_own_ties(self, model: nn.Module) -> None:
        if not DECLARES_TIES and tied_names(model):
            self.unpromised("before release 5, only a tie of the embeddings is documented")

    if hasattr(integration, "infer_auto_device_map"):

        def plan(
            self, model: nn.Module, budgets: dict[Target, int], no_split: list[str], dtype: torch.dtype | None
        ) -> Any:
            """What `device_map="sequential"` does with `max_memory` and `_no_split_modules`."""
            decline_reserved_names(model)
            return integration.infer_auto_device_map(as_pretrained(model), budgets, no_split)


def has_a_tie_with_nan(model: nn.Module, folder: Path) -> bool:
    ties = tied_names(model)
    state = saved_in(str(folder)) if ties else {}
    return any(state[name].float().isnan().any() for name in ties if name in state)


def decline_reserved_names(model: nn.Module) -> None:
    if any(
        hasattr(transformers.PreTrainedModel, name)
        for name in model._modules | model._parameters | model._buffers
    ):
        raise Declined("a model cannot have a child or tensor with the name of an attribute of its class")
