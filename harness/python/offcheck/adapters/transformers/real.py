"""What transformers does with its own models."""

import inspect
import traceback
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import cpu_offload
from accelerate.utils.modeling import get_state_dict_offloaded_model
from torch import Tensor
from transformers.integrations import accelerate as integration

from offcheck import Declined, DeviceMap, Step, Target, Way
from offcheck.models import steps


def with_map(
    cls: Any, checkpoint: str, dtype: torch.dtype, device_map: DeviceMap, folder: str, options: dict[str, Any]
) -> Any:
    return load(
        cls, checkpoint, {"dtype": dtype, "device_map": device_map, "offload_folder": folder} | options
    )


def with_budgets(
    cls: Any,
    checkpoint: str,
    dtype: torch.dtype,
    budgets: dict[Target, int],
    folder: str,
    options: dict[str, Any],
) -> Any:
    given = {"dtype": dtype, "device_map": "auto", "max_memory": dict(budgets), "offload_folder": folder}
    return load(cls, checkpoint, given | options)


def load(cls: Any, checkpoint: str, given: dict[str, Any]) -> Any:
    try:
        return cls.from_pretrained(checkpoint, **given)
    except ValueError as error:
        if given["offload_folder"] is None and "offload_folder" in str(error) and converts(cls, checkpoint):
            raise Declined("it asks for an `offload_folder`, as its weights have to be converted") from None
        if traceback.extract_tb(error.__traceback__)[-1].name == "validate_environment":
            raise Declined(f"transformers refuses to offload this quantized model: {error}") from None
        raise


def converts(cls: Any, checkpoint: str) -> bool:
    """Whether loading does more than rename weights, so that the checkpoint cannot be their store."""
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    if hasattr(config, "quantization_config") or not any(Path(checkpoint).glob("*.safetensors")):
        return True
    if transformers.__version__.startswith("4."):
        return False
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    with torch.device("meta"):
        model = getattr(cls, "from_config", cls)(config)
    return any(isinstance(each, WeightConverter) for each in get_model_conversion_mapping(model))


def plan(model: Any, budgets: dict[Target, int], options: dict[str, Any]) -> Any:
    """What `from_pretrained` calls."""
    home = integration if hasattr(integration, "_get_device_map") else transformers.modeling_utils
    given = {"model": model, "device_map": options.get("device_map", "auto"), "max_memory": dict(budgets)}
    names = inspect.signature(home._get_device_map).parameters
    return home._get_device_map(**{name: given.get(name) for name in names})


def offload(cls: Any, checkpoint: str, dtype: torch.dtype, device: str, blocks: list[str]) -> Any:
    return cpu_offload(
        cls.from_pretrained(checkpoint, dtype=dtype), device, preload_module_classes=blocks or None
    )


def save_pretrained(model: Any, folder: str, options: dict[str, Any]) -> dict[str, Tensor]:
    # It finds offloaded weights by itself only under a device map.
    model.save_pretrained(folder, state_dict=get_state_dict_offloaded_model(model), **options)
    return steps.reloaded(model, folder)


def tie_weights(model: Any) -> None:
    model.tie_weights()


def resize_embeddings(model: Any) -> None:
    model.resize_token_embeddings(model.config.get_text_config().vocab_size + 8)


SHARDED = ("max_shard_size=20000",)
_SAVE = (Step(steps.save_pretrained, options=SHARDED),)
_OURS = "nothing is documented for saving after `cpu_offload`, so this is the adapter's own way to do it"
_SAVE_WITH_STATE = (Step(save_pretrained, steps.save_pretrained, unpromised=_OURS, options=SHARDED),)
_UNDOCUMENTED = "nothing is documented for this call on an offloaded model"

_LOADING = ("offload_folder=null", "offload_buffers")
_PLANNERS = ("device_map=sequential", "device_map=balanced", "device_map=balanced_low_0")

WAYS = (
    Way("map", with_map, _SAVE, options=_LOADING),
    Way("auto", with_budgets, _SAVE, options=(*_LOADING, *_PLANNERS), plan=plan),
    Way("offload", offload, _SAVE_WITH_STATE, for_programs=False),
)
STEPS = (Step(tie_weights, unpromised=_UNDOCUMENTED), Step(resize_embeddings, unpromised=_UNDOCUMENTED))
