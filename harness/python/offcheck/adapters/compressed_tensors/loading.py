"""`load_offloaded_model`: transformers loads a checkpoint, and compressed-tensors takes the model over."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from compressed_tensors import offload as ct
from torch import nn

from offcheck import Declined, DeviceMap
from offcheck.adapters.transformers import decline_reserved_names, has_a_tie_with_nan
from offcheck.adapters.transformers.pretrained import from_pretrained, tied_names
from offcheck.adapters.trees import (
    has_tied_buffers,
    shared_modules,
    target_of,
    ties,
    with_main_first,
)
from offcheck.models.steps import saved_in

_MORE_THAN_ANY_HOST = 2**60
_KNOWS_DISK = 'device_map="disk"' in (ct.load_offloaded_model.__doc__ or "")


class AutoModel:
    """The class for the library to patch. Like those of transformers, it picks the model's own class."""

    @classmethod
    def from_pretrained(cls, folder: Path, skeleton: nn.Module, dtype: Any, **options: Any) -> Any:
        # In several processes the library first loads a model only to count its tensors.
        if options.pop("tie_word_embeddings", None) is not None:
            skeleton = deepcopy(skeleton)
        return from_pretrained(skeleton, folder, dtype, **options)


def decline_obstacles(model: nn.Module, folder: Path, device_map: DeviceMap) -> None:
    decline_reserved_names(model)
    if obstacle := _obstacle(model, folder, device_map):
        raise Declined(f"transformers cannot load {obstacle}, so compressed-tensors never gets the model")


def _obstacle(model: nn.Module, folder: Path, device_map: DeviceMap) -> str | None:
    """What transformers' own adapter keeps out of its cases, or has as a known failure."""
    if shared_modules(model) or has_tied_buffers(model):
        return "a module or a buffer that has two names"
    if any(len({module for module, _ in tie}) < len(tie) for tie in ties(model)):
        return "a tie within one module"
    if any(key and target_of(device_map, key.rpartition(".")[0]) is not None for key in device_map):
        return "by a map with one key below another"
    if has_a_tie_with_nan(model, folder):
        return "a tie that holds NaN"
    on_disk = {name for name in tied_names(model).values() if target_of(device_map, name) == "disk"}
    if on_disk and on_disk - saved_in(str(folder)).keys():
        return "a tie to disk that is stored under a later name only"
    return None


def spelt(device_map: DeviceMap, main: torch.device, how: str | None) -> tuple[Any, dict[str, int]]:
    """A `device_map` argument that means this map, and the arguments that the context needs for that."""
    targets = {*device_map.values()}
    if how and targets in ({"cpu"}, {"disk"}) and main.type == "cpu":
        if how == "word" and (_KNOWS_DISK or "cpu" in targets):
            return targets.pop(), {}
        return "auto_offload", {"extra_cpu_mem": _MORE_THAN_ANY_HOST if "disk" in targets else 0}
    if how and targets == {0}:
        return "cuda:0" if how == "word" else "sequential", {}
    return with_main_first(device_map, main), {}


def placing(device_map: Any) -> dict[str, Any]:
    """In several processes the library reads the size of each one's GPU, unless it is given budgets."""
    needs_budgets = torch.distributed.is_initialized() and not torch.cuda.is_available()
    is_planned = device_map in ("disk", "auto_offload")
    budgets = {"max_memory": {"cpu": _MORE_THAN_ANY_HOST}} if needs_budgets and not is_planned else {}
    return {"device_map": device_map, **budgets}
