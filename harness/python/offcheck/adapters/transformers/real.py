"""What transformers does with its own models."""

from typing import Any

import torch
from accelerate import cpu_offload
from accelerate.utils.modeling import get_state_dict_offloaded_model
from torch import Tensor

from offcheck import DeviceMap, Step, Target, Way
from offcheck.models import steps


def with_map(cls: Any, checkpoint: str, dtype: torch.dtype, device_map: DeviceMap, folder: str) -> Any:
    return cls.from_pretrained(checkpoint, dtype=dtype, device_map=device_map, offload_folder=folder)


def with_budgets(
    cls: Any, checkpoint: str, dtype: torch.dtype, budgets: dict[Target, int], folder: str
) -> Any:
    return cls.from_pretrained(
        checkpoint, dtype=dtype, device_map="auto", max_memory=budgets, offload_folder=folder
    )


def offload(cls: Any, checkpoint: str, dtype: torch.dtype, device: str, blocks: list[str]) -> Any:
    return cpu_offload(
        cls.from_pretrained(checkpoint, dtype=dtype), device, preload_module_classes=blocks or None
    )


def save_pretrained(model: Any, folder: str) -> dict[str, Tensor]:
    # It finds offloaded weights by itself only under a device map.
    model.save_pretrained(folder, state_dict=get_state_dict_offloaded_model(model))
    return steps.reloaded(model, folder)


def tie_weights(model: Any) -> None:
    model.tie_weights()


def resize_embeddings(model: Any) -> None:
    model.resize_token_embeddings(model.config.get_text_config().vocab_size + 8)


_SAVE = (Step(steps.save_pretrained),)
_OURS = "nothing is documented for saving after `cpu_offload`, so this is the adapter's own way to do it"
_SAVE_WITH_STATE = (Step(save_pretrained, steps.save_pretrained, unpromised=_OURS),)
_UNDOCUMENTED = "nothing is documented for this call on an offloaded model"

WAYS = (
    Way("map", with_map, _SAVE),
    Way("auto", with_budgets, _SAVE),
    Way("offload", offload, _SAVE_WITH_STATE),
)
STEPS = (Step(tie_weights, unpromised=_UNDOCUMENTED), Step(resize_embeddings, unpromised=_UNDOCUMENTED))
