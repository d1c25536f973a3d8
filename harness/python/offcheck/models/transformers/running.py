"""Building a model and decoding with it. Plain scripts hold copies of these functions."""

import copy
from typing import Any

import torch
import transformers

from offcheck.models.recipe import fill


def build(architecture: str, config: dict[str, Any]) -> Any:
    cls: Any = getattr(transformers, architecture, None)
    if transformers.PreTrainedModel not in getattr(cls, "__mro__", ()):
        raise ValueError(f"transformers has no model class {architecture}")
    torch.manual_seed(0)
    # Only a type's own class writes its name to a checkpoint, and so gets its tensors back.
    kind = transformers.CONFIG_MAPPING[config["model_type"]] if "model_type" in config else cls.config_class
    model = cls(kind(**copy.deepcopy(config))).float().eval()
    fill(model)
    return model


def load(architecture: str, folder: str, dtype: torch.dtype | str) -> Any:
    """With the configuration's own class, which shows whether its type borrows the model's class."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    return getattr(transformers, architecture).from_pretrained(folder, config=config, dtype=dtype)


def can_decode(model: Any) -> bool:
    return bool(model.can_generate())


def decode(model: Any, inputs: dict[str, Any]) -> Any:
    """The logits of one step that reads the cache of a prefill."""
    prefill = model(**inputs, use_cache=True)
    known = ("cache", "past_key_values", "cache_params", "state", "mems", "past_buckets_states")
    names = [name for name in known if name in prefill]
    if not names:
        raise ValueError("the model returns no cache")
    step = {names[0]: prefill[names[0]]}
    if "decoder_input_ids" in inputs:
        step |= inputs | {"decoder_input_ids": inputs["decoder_input_ids"][:, -1:]}
    else:
        step["input_ids"] = inputs["input_ids"][:, -1:]
    return model(**step, use_cache=True).logits


def generate(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Three greedy tokens, and the logits from which each was chosen."""
    greedy = {"do_sample": False, "num_beams": 1, "use_cache": True, "min_new_tokens": 3, "max_new_tokens": 3}
    output = model.generate(**inputs, **greedy, return_dict_in_generate=True, output_logits=True)
    return {"sequences": output.sequences, "logits": output.logits}
