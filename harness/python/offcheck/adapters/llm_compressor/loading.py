"""How a model is loaded for `oneshot`."""

import sys
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
import transformers
from llmcompressor.utils import dev
from safetensors import SafetensorError

from offcheck import Declined, DeviceMap, Target, Tier, Way
from offcheck.adapters.transformers.real import plan
from offcheck.models.steps import loader_of

_CONVERSIONS = "transformers.conversion_mapping"


def loading(cls: Any) -> AbstractContextManager[object]:
    """What the release's examples load in. It hands offloading to compressed-tensors, and splits experts."""
    context: AbstractContextManager[object] = (
        dev.load_context(cls) if hasattr(dev, "load_context") else nullcontext()
    )
    return context


def load(cls: Any, checkpoint: str, **given: Any) -> Any:
    # The context replaces the method of the class that it gets, and binds it there for good.
    class Loader:
        __wrapped__ = cls
        from_pretrained = cls.from_pretrained

    with loading(Loader):
        try:
            return Loader.from_pretrained(checkpoint, **given)
        except SafetensorError as error:
            if "device disk is invalid" in str(error):
                raise Declined("before release 5, transformers cannot load all of a model to disk") from None
            raise


@cache
def usual_conversions() -> Any:
    return sys.modules[_CONVERSIONS]._build_checkpoint_conversion_mapping()


def forget_conversions() -> None:
    """`load_context` changes how the process reads a type's checkpoints. Any other process is as before."""
    tables = vars(sys.modules.get(_CONVERSIONS, transformers))
    if registered := tables.get("USER_REGISTERED_MAPPINGS"):
        registered.clear()
        tables["_checkpoint_conversion_mapping_cache"] = dict(usual_conversions())


def resident(model: Any, checkpoint: str, device: str) -> Any:
    return load(loader_of(model), checkpoint, dtype=model.dtype, device_map=device)


def with_map(cls: Any, checkpoint: str, dtype: torch.dtype, device_map: DeviceMap, folder: str) -> Any:
    return load(cls, checkpoint, dtype=dtype, device_map=device_map, offload_folder=folder)


def with_budgets(
    cls: Any, checkpoint: str, dtype: torch.dtype, budgets: dict[Target, int], folder: str
) -> Any:
    return load(
        cls, checkpoint, dtype=dtype, device_map="auto", max_memory=dict(budgets), offload_folder=folder
    )


def whole(cls: Any, checkpoint: str, dtype: torch.dtype, to: Tier, folder: str) -> Any:
    """`oneshot` itself chooses the device that the model runs on."""
    if to == "cpu":
        return load(cls, checkpoint, dtype=dtype, device_map="cpu")
    return with_budgets(cls, checkpoint, dtype, {"cpu": 0}, folder)


def with_hooks(cls: Any, checkpoint: str, dtype: torch.dtype, device_map: DeviceMap, folder: str) -> Any:
    """By transformers alone, so that `oneshot` takes the model over from accelerate."""
    return cls.from_pretrained(checkpoint, dtype=dtype, device_map=device_map, offload_folder=folder)


WAYS = (
    Way("whole", whole, plain=resident),
    Way("map", with_map, plain=resident),
    Way("auto", with_budgets, plain=resident, plan=plan),
    Way("hooks", with_hooks),
)
