"""From a class's name and its settings to a model or a pipeline."""

from importlib import import_module
from typing import Any

import diffusers
import torch

from offcheck.models.recipe import fill


def build(architecture: str, config: dict[str, Any]) -> Any:
    """In a pipeline's `config`, each component is `{CLASS: SETTINGS}`."""
    # Seeded once, so that two components of one shape differ, and one cannot pass for the other.
    torch.manual_seed(0)
    cls: Any = getattr(diffusers, architecture, None)
    if not (isinstance(cls, type) and issubclass(cls, diffusers.DiffusionPipeline)):
        return build_component(architecture, config)
    parts = {
        name: build_component(*next(iter(part.items()))) if isinstance(part, dict) else part
        for name, part in config.items()
    }
    pipeline = cls(**parts)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def load(architecture: str, folder: str, dtype: torch.dtype) -> Any:
    return getattr(diffusers, architecture).from_pretrained(folder, torch_dtype=dtype)


def class_named(name: str) -> Any:
    """A class that only its pipelines use has the path of its module before it, as in `ltx2.vocoder.NAME`."""
    import transformers

    module, _, last = name.rpartition(".")
    if module:
        return getattr(import_module(f"diffusers.pipelines.{module}"), last, None)
    return getattr(diffusers, name, None) or getattr(transformers, name, None)


def build_component(name: str, config: dict[str, Any]) -> Any:
    cls = class_named(name)
    bases = {base.__name__ for base in getattr(cls, "__mro__", ())}
    if bases & {"SchedulerMixin", "PreTrainedTokenizerBase", "ImageProcessingMixin", "BaseGuidance"}:
        return cls(**config)
    if not bases & {"ModelMixin", "PreTrainedModel"}:
        raise ValueError(f"{name} is no model, scheduler or tokenizer of diffusers or transformers")
    model = cls(**config) if "ModelMixin" in bases else cls(cls.config_class(**config))
    fill(model)
    return model.eval()
