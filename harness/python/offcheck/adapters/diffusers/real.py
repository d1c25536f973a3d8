"""The ways in which diffusers offloads a real model or pipeline."""

from typing import Any

import diffusers
import torch
from diffusers.hooks import apply_group_offloading

from offcheck import Step, Way
from offcheck.models.steps import root_of, save_pretrained
from offcheck.ways import PLACEMENT

IN_GROUPS = ("non_blocking", "use_stream", "record_stream", "low_cpu_mem_usage")


def group_leaf(model: Any, device: str, to: str, folder: str, options: dict[str, Any]) -> Any:
    return in_groups(model, device, options, folder if to == "disk" else None, offload_type="leaf_level")


def group_block(model: Any, device: str, to: str, folder: str, options: dict[str, Any]) -> Any:
    # With a stream, a group is documented to be one block.
    size = 1 if "use_stream" in options else options.get("num_blocks_per_group", 2)
    level = {"offload_type": "block_level", "num_blocks_per_group": size}
    return in_groups(model, device, options, folder if to == "disk" else None, **level)


def in_groups(model: Any, device: str, options: dict[str, Any], folder: str | None, **given: Any) -> Any:
    given |= dict.fromkeys({"non_blocking", "use_stream", "low_cpu_mem_usage"} & {*options}, True)
    if "use_stream" in options:
        given |= dict.fromkeys({"record_stream"} & {*options}, True)
    if (
        "exclude_modules" in options
        and hasattr(model, "components")
        and hasattr(model, "enable_group_offload")
    ):
        given["exclude_modules"] = "second"
    return offload_groups(model, device, offload_to_disk_path=folder, **given)


def offload_groups(model: Any, device: str, **options: Any) -> Any:
    devices = {"onload_device": torch.device(device), "offload_device": torch.device("cpu")}
    if hasattr(model, "enable_group_offload"):
        model.enable_group_offload(**devices, **options)
    elif isinstance(model, torch.nn.Module):
        apply_group_offloading(model, **devices, **options)
    else:
        # Older pipelines have no method for it.
        for component in model.components.values():
            if isinstance(component, torch.nn.Module):
                offload_groups(component, device, **options)
    return model


def offload_models(model: Any, device: str) -> Any:
    model.enable_model_cpu_offload(device=device)
    return model


def offload_sequentially(model: Any, device: str) -> Any:
    model.enable_sequential_cpu_offload(device=device)
    return model


def offload_as_a_component(model: Any, device: str) -> Any:
    """What `enable_sequential_cpu_offload` does to each model of a pipeline."""
    from accelerate import cpu_offload

    return cpu_offload(model, torch.device(device), offload_buffers=len(model._parameters) > 0)


def keep_resident(model: Any, device: str) -> Any:
    """Hooks that only move inputs, as a load of 8-bit weights leaves them."""
    from accelerate import dispatch_model

    for part in root_of(model.to(device)).children():
        # Some arguments are caches that a layer writes to, and moving them would make copies.
        kept = getattr(part, "_skip_keys", None) or getattr(part, "_skip_keys_device_placement", None)
        dispatch_model(part, {"": torch.device(device).index}, force_hooks=True, skip_keys=kept)
    return model


def from_pretrained(cls: Any, checkpoint: str, dtype: torch.dtype, device_map: Any, folder: str) -> Any:
    return cls.from_pretrained(checkpoint, torch_dtype=dtype, device_map=device_map, offload_folder=folder)


def auto(cls: Any, checkpoint: str, dtype: torch.dtype, budgets: Any, folder: str) -> Any:
    return cls.from_pretrained(
        checkpoint, torch_dtype=dtype, device_map="auto", max_memory=dict(budgets), offload_folder=folder
    )


def plan(model: Any, budgets: Any, dtype: torch.dtype) -> Any:
    """What `from_pretrained` calls."""
    from diffusers.models.model_loading_utils import _determine_device_map

    return _determine_device_map(model, "auto", dict(budgets), dtype)


def remove(model: Any) -> None:
    model.remove_all_hooks()
    model.to("cpu")


def _is_pipeline(model: Any) -> bool:
    return isinstance(model, diffusers.DiffusionPipeline)


def _takes_groups(model: Any) -> bool:
    return all(getattr(module, "_supports_group_offloading", True) for module in root_of(model).modules())


def _takes_a_map(model: Any) -> bool:
    """diffusers refuses to plan for a model unless each model in it says what must not be split."""
    return isinstance(model, diffusers.ModelMixin) and all(
        module._no_split_modules is not None
        for module in model.modules()
        if isinstance(module, diffusers.ModelMixin)
    )


# Only a forward reads the disk, and nothing public ends group offloading.
_GROUP_STEPS = (Step(save_pretrained, unpromised="saving is not documented under group offloading"),)

WAYS: tuple[Way, ...] = (
    Way("group-leaf", group_leaf, _GROUP_STEPS, _takes_groups, needs_accelerator=True, options=IN_GROUPS),
    Way(
        "group-block",
        group_block,
        _GROUP_STEPS,
        _takes_groups,
        needs_accelerator=True,
        options=(*IN_GROUPS, "num_blocks_per_group=1"),
    ),
    Way(
        "model",
        offload_models,
        (Step(save_pretrained), Step(remove)),
        lambda model: _is_pipeline(model) and model.model_cpu_offload_seq is not None,
        needs_accelerator=True,
    ),
    # Here and under a map, the state has meta tensors, which `save_pretrained` does not look behind.
    Way("sequential", offload_sequentially, (Step(remove),), _is_pipeline, needs_accelerator=True),
    Way(
        "sequential-alone",
        offload_as_a_component,
        applies=lambda model: isinstance(model, diffusers.ModelMixin),
        needs_accelerator=True,
        unpromised="sequential offloading is documented for pipelines, not for a model alone",
    ),
    Way("from-pretrained", from_pretrained, applies=_takes_a_map),
    Way("auto", auto, applies=_takes_a_map, plan=plan),
    Way("resident", keep_resident, applies=_is_pipeline, needs_accelerator=True, offloads=False),
)
LOADERS = {f"diffusers:{name}.from_pretrained": PLACEMENT for name in ("DiffusionPipeline", "ModelMixin")}
PLACERS = (
    *(
        f"diffusers:DiffusionPipeline.enable_{how}_offload"
        for how in ("model_cpu", "sequential_cpu", "group")
    ),
    "diffusers:ModelMixin.enable_group_offload",
    "diffusers.hooks:apply_group_offloading",
)
