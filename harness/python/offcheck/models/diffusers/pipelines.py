"""A small pipeline, and the arguments of a short call of it."""

import inspect
import json
from typing import Any

import diffusers

from offcheck.models.diffusers.shrinking import HEAD, SIDE, WIDTH, defaults, differing, shrink
from offcheck.models.diffusers.trial import check_size
from offcheck.models.recipe import Unbuildable, own_code
from offcheck.wire import Json

_VOCABULARY = 128
"""Enough for the special tokens, which are all that a tokenizer knows without its files."""
# What is no part of an architecture, or what follows from the settings that shrink.
_DROPPED = {
    *("architectures", "auto_map", "transformers_version", "dtype", "torch_dtype", "id2label", "label2id"),
    *("layer_types", "max_window_layers", "num_decoder_layers"),
}


def small_pipeline(architecture: str, components: Json) -> Json:
    parameters = inspect.signature(getattr(diffusers, architecture)).parameters
    clips = [key for key, part in components.items() if _class_of(part).startswith("CLIPText")]
    config: Json = {}
    for key, parameter in parameters.items():
        part = components.get(key)
        if isinstance(part, dict):
            ((name, settings),) = part.items()
            sizes: Json = {}
            if key in clips[:2] and len(clips) > 1:
                # Their outputs are joined side by side. Only a UNet takes one pooled output and not both.
                sizes = {"hidden_size": HEAD, "projection_dim": WIDTH if "unet" in components else HEAD}
            config[key] = {name: _small_component(name, settings, sizes)}
        elif key == "requires_safety_checker":
            config[key] = False
        elif parameter.default is parameter.empty or (key in components and part != parameter.default):
            config[key] = part
    return config


def _class_of(part: object) -> str:
    return str(next(iter(part))) if isinstance(part, dict) else ""


def _small_component(name: str, settings: Json, sizes: Json) -> Json:
    import transformers

    cls: Any = getattr(diffusers, name, None) or getattr(transformers, name, None)
    if not hasattr(cls, "__mro__"):
        raise own_code(f"neither diffusers nor transformers has {name}, so it needs")
    if issubclass(cls, transformers.PreTrainedTokenizerBase):
        return {"model_max_length": SIDE}
    if issubclass(cls, diffusers.SchedulerMixin):
        return differing(settings, defaults(cls))
    if issubclass(cls, diffusers.ModelMixin):
        usual = defaults(cls)
        config = differing(shrink(usual | settings), usual)
    elif issubclass(cls, transformers.PreTrainedModel):
        usual = _of_text_encoder(json.loads(cls.config_class().to_json_string(use_diff=False)))
        config = differing(_few_words(shrink(usual | _of_text_encoder(settings))) | sizes, usual)
    else:
        raise Unbuildable(f"no small form builds: {name} is no model, scheduler or tokenizer")
    check_size(name, config, cls)
    return config


def _of_text_encoder(settings: Json) -> Json:
    kept = {key: value for key, value in settings.items() if key not in _DROPPED and key[:1] != "_"}
    return {
        key: _of_text_encoder(value) if key.endswith("_config") and value else value
        for key, value in kept.items()
    }


def _few_words(settings: Json) -> Json:
    small = dict(settings)
    for key, value in settings.items():
        if key == "vocab_size":
            small[key] = _VOCABULARY
        elif key.endswith("_token_id") and isinstance(value, int) and value >= _VOCABULARY:
            small[key] = 2
        elif key.endswith("_config") and isinstance(value, dict):
            small[key] = _few_words(value)
    return small


def calls(architecture: str, full_size: bool) -> list[Json]:
    """Guesses, the likeliest first."""
    takes = inspect.signature(getattr(diffusers, architecture).__call__).parameters
    sides = [256] if full_size else [32, 64]
    guesses = [
        {
            "prompt": "a cat",
            "class_labels": [1],
            "height": side,
            "width": side,
            "num_frames": 5,
            # The second step finds what the first left behind.
            "num_inference_steps": 2,
            **({} if full_size else {"max_sequence_length": SIDE}),
            "use_resolution_binning": False,
            "output_type": "pt",
        }
        for side in sides
    ]
    return [{key: value for key, value in guess.items() if key in takes} for guess in guesses]
