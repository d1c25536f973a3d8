"""Building a model and decoding with it."""

import copy
from typing import Any

import torch
import transformers

from offcheck.models.recipe import fill
from offcheck.models.steps import pretrained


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
    return pretrained(getattr(transformers, architecture), folder, dtype, config=config)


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


def generate(model: Any, inputs: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """Three tokens, and the logits from which each was chosen. The model's `generation_config` says how."""
    given = {"min_new_tokens": 3, "max_new_tokens": 3, "use_cache": True} | options
    if given.pop("forbid_tokens", False):
        given |= {"bad_words_ids": [[3], [4, 5]], "suppress_tokens": [6], "sequence_bias": [[[7], -9.0]]}
    if given.get("cache_implementation", model.generation_config.cache_implementation) == "static":
        given["disable_compile"] = True
    output = model.generate(**inputs, **given, return_dict_in_generate=True, output_logits=True)
    return {"sequences": output.sequences, "logits": output.logits}


def assist(model: Any, inputs: dict[str, Any], options: dict[str, Any], fresh: Any, elsewhere: str) -> Any:
    """Generates with a plain copy of the model as its assistant."""
    others = {name: value for name, value in options.items() if name != "assistant"}
    return generate(model, inputs, others | {"assistant_model": fresh.to(elsewhere)})
