"""Small settings for each component of a pipeline."""

import inspect
from typing import Any

import diffusers

from offcheck.models.diffusers.building import class_named
from offcheck.models.diffusers.components import TOKENIZER
from offcheck.models.diffusers.shrinking import HEAD, SIDE, WIDTH, defaults, differing, shrink
from offcheck.models.diffusers.trial import building, check_size
from offcheck.models.recipe import Unbuildable, own_code
from offcheck.wire import Json

_CHAT = "{% for message in messages %}{{ message.content }}{% endfor %}"
_BYTES = 256
"""A small vocabulary grows by a token for each byte, and its special tokens move up as far."""
_VISION: Json = {"image_size": 224, "patch_size": 56}
"""Image processors give this size by default, and some pipelines insist on it."""


def small_pipeline(architecture: str, components: Json) -> Json:
    parameters = inspect.signature(getattr(diffusers, architecture)).parameters
    clips = [key for key, part in components.items() if _class_of(part).startswith("CLIPText")]
    config: Json = {}
    for key, parameter in parameters.items():
        part = components.get(key)
        if isinstance(part, dict):
            ((name, settings),) = part.items()
            sizes = _VISION if name.startswith(("CLIPVision", "SiglipVision")) else {}
            if key in clips and {"text_encoder", "text_encoder_2"} <= set(clips):
                # Their outputs are joined side by side. Only a UNet takes one pooled output and not both.
                sizes = {"hidden_size": HEAD, "projection_dim": WIDTH if "unet" in components else HEAD}
            with building():
                config[key] = _small_component(name, settings, sizes)
        elif key == "requires_safety_checker":
            config[key] = False
        elif parameter.default is parameter.empty or (key in components and part != parameter.default):
            config[key] = part
    return config


def _class_of(part: object) -> str:
    return str(next(iter(part))) if isinstance(part, dict) else ""


def _small_component(name: str, settings: Json, sizes: Json) -> Json:
    import transformers

    if "Tokenizer" in name and not hasattr(diffusers, name):
        return {TOKENIZER: {"model_max_length": SIDE, "extra_ids": 0, "chat_template": _CHAT}}
    cls = class_named(name)
    if not hasattr(cls, "__mro__"):
        raise own_code(f"neither diffusers nor transformers has {name}, so it needs")
    if issubclass(cls, transformers.ImageProcessingMixin):
        return {name: {}}
    if issubclass(cls, diffusers.ModelMixin):
        usual = defaults(cls)
        config = differing(shrink(usual | settings), usual)
    elif issubclass(cls, transformers.PreTrainedModel):
        config = _small_encoder(cls.config_class, settings) | sizes
    elif issubclass(cls, diffusers.ConfigMixin):
        return {name: differing(settings, defaults(cls))}
    else:
        raise Unbuildable(f"no small form builds: {name} is no model, scheduler or tokenizer")
    check_size(cls, config)
    return {name: config}


def _small_encoder(kind: Any, settings: Json) -> Json:
    """A model of transformers shrinks as it would alone."""
    from offcheck.models.transformers import fields, released, shrinking

    real = fields.fields_of(fields.make(kind, settings))
    small = shrinking.shrink(real if settings else released.with_features(real), shrinking.SCALES[0])
    for part in fields.parts(small):
        for key, value in part.items():
            if type(value) is int and value > 2 and (key == "vocab_size" or shrinking.TOKEN.search(key)):
                part[key] += _BYTES
    small.pop("model_type", None)
    return fields.shorten(kind, small)
