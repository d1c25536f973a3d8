"""The step `oneshot`: calibrating, compressing and saving, as the library's examples do."""

import copy
import dataclasses
import os
from contextlib import suppress
from functools import partial
from typing import Any

import llmcompressor
import torch
from datasets import Dataset
from datasets.table import InMemoryTable
from llmcompressor.args import DatasetArguments
from llmcompressor.utils import dev
from llmcompressor.utils.helpers import DisableQuantization

from offcheck import Checkpoint, Declined
from offcheck.adapters.llm_compressor import recipes
from offcheck.adapters.llm_compressor.loading import forget_conversions
from offcheck.adapters.llm_compressor.reloading import reload
from offcheck.models.steps import loader_of, moved

# They go to `oneshot` as they are.
_CALIBRATION = (
    *("pipeline=sequential", "pipeline=basic", "pipeline=datafree"),
    *("sequential_offload_device=cuda:1", "sequential_targets_per_subgraph=2", "sequential_prefetch"),
    *("propagate_error=false", "stage_weights_in_pinned_memory", "layerwise_compression"),
    "moe_calibrate_all_experts=false",
)
ARGUMENTS = {field.name for field in dataclasses.fields(DatasetArguments)}
OPTIONS = (
    *recipes.offered(),
    *(word for word in _CALIBRATION if word.partition("=")[0] in ARGUMENTS),
    *("save_compressed=false", "max_shard_size=20000", "dispatch", "save_twice", "one_by_one"),
)


def suits(model: Any, option: str) -> bool:
    if option in ("sparsity=reap", "moe_calibrate_all_experts=false"):
        return any(name.endswith("experts") for name, _ in model.named_modules())
    if option == "sequential_offload_device=cuda:1":
        return torch.cuda.device_count() > 1
    return option != "also=towers" or bool(model.config.sub_configs)


def takes_tokens(model: Any) -> bool:
    return bool(
        hasattr(model, "config_class") and model.can_generate() and model.main_input_name == "input_ids"
    )


def calibration_of(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """The model's inputs, and the same with other words. Special tokens stay where they are."""
    first = moved(inputs, "cpu", model.dtype)
    settings = vars(model.config).items()
    special = [value for name, value in settings if "token" in name and isinstance(value, int)]
    words = torch.tensor([word for word in range(3, 60) if word not in special])
    tokens = first["input_ids"]
    others = words[(tokens + torch.arange(tokens.numel()).view_as(tokens)) % len(words)]
    samples = [first, first | {"input_ids": tokens.where(torch.isin(tokens, torch.tensor(special)), others)}]
    # Each rank needs a sample.
    count = max(len(samples), torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1)
    rows = [[index % len(samples)] for index in range(count)]
    return {
        # Its rows only number the samples. Working out a fingerprint fails beside a newer pyarrow.
        "dataset": Dataset(InMemoryTable.from_pydict({"input_ids": rows}), fingerprint="samples"),
        "data_collator": lambda rows: copy.deepcopy(samples[rows[0]["input_ids"][0]]),
        "num_calibration_samples": count,
        "shuffle_calibration_samples": False,
    }


def compress(model: Any, inputs: dict[str, Any], options: dict[str, Any]) -> None:
    recipe = recipes.recipe_of(model, options)
    given = {name: value for name, value in options.items() if name in ARGUMENTS}
    if given.get("pipeline") != "datafree":
        given |= calibration_of(model, inputs)
    elif recipes.needs_data(options):
        raise Declined("its recipe needs data, which that pipeline does not give it")
    for part in [[each] for each in recipe] if "one_by_one" in options else [recipe]:
        with torch.enable_grad():
            # A processor is only for tokenizing.
            llmcompressor.oneshot(model=model, recipe=part, processor=object(), **given)


def undispatched_outputs(model: Any, inputs: dict[str, Any]) -> Any:
    """With quantization off. None if the model does not run, which is promised only once it is dispatched."""
    device = "cuda:0" if torch.cuda.is_available() else "cpu"
    with suppress(RuntimeError), DisableQuantization(model):
        return model(**moved(inputs, device, model.dtype))
    return None


def oneshot(
    model: Any, checkpoint: str, inputs: dict[str, Any], folder: str, options: dict[str, Any]
) -> Checkpoint:
    cls, dtype, outputs = loader_of(model), model.dtype, None
    keeps = recipes.keeps_outputs(model, options)
    saving = {name: options[name] for name in ("save_compressed", "max_shard_size") if name in options}
    try:
        compress(model, inputs, options)
        if "dispatch" in options:
            dev.dispatch_for_generation(model)
            model(**moved(inputs, str(model.device), dtype))
        if keeps and not recipes.is_plain(options):
            keeps = (outputs := undispatched_outputs(model, inputs)) is not None
        if "save_twice" in options:
            model.save_pretrained(os.path.join(folder, "first"), **saving)
        model.save_pretrained(folder, **saving)
    finally:
        forget_conversions()
    source = recipes.as_meant(cls.from_pretrained(checkpoint, dtype=dtype), options) if keeps else None
    return Checkpoint(
        folder, recipes.changes_of(options), source, outputs, partial(reload, cls, dtype, options)
    )


def oneshot_in_place(
    model: Any, checkpoint: str, inputs: dict[str, Any], folder: str, options: dict[str, Any]
) -> Checkpoint:
    """For the twin, which `dispatch` would spread over the devices."""
    return oneshot(
        model, checkpoint, inputs, folder, {key: options[key] for key in options if key != "dispatch"}
    )
