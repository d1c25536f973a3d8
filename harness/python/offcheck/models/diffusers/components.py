"""A pipeline's components, from the annotations of its `__init__`."""

import inspect
import re
import typing
from collections.abc import Iterator
from typing import Any

import diffusers

from offcheck.models.diffusers import needs, starts
from offcheck.models.diffusers.building import class_named
from offcheck.models.recipe import Unbuildable
from offcheck.wire import Json

TOKENIZER = "ByT5Tokenizer"
"""It stands in for every tokenizer, as it reads bytes and so needs no files."""
# These only filter a result or rewrite a request.
_LEFT_OUT = r"safety_checker|watermarker|prompt_enhancer|^pe(_|$)|duration_head"
_FOR_IMAGES = r"image_encoder|feature_extractor"
# By an annotation that names no one class, or one that cannot be built alone.
_STAND_INS = {
    "KarrasDiffusionSchedulers": "DDIMScheduler",
    "SchedulerMixin": "FlowMatchEulerDiscreteScheduler",
    "BaseGuidance": "ClassifierFreeGuidance",
    "PreTrainedModel": "Qwen3Model",
    "CLIPProcessor": "CLIPImageProcessor",
}
# Where an annotation gives a choice, the first counts unless one of these is in it.
_PREFERRED = ("AutoencoderKLWan", "UNet2DConditionModel")


def components_of(pipeline: Any) -> Json:
    """Each is `{CLASS: SETTINGS}` at full size, as if a checkpoint had given it."""
    parameters = inspect.signature(pipeline).parameters
    takes = inspect.signature(pipeline.__call__).parameters
    annotations = typing.get_type_hints(pipeline.__init__)
    chosen = {}
    for key, parameter in parameters.items():
        is_optional = parameter.default is not parameter.empty or key in pipeline._optional_components
        # They serve only an IP-Adapter or a safety checker, unless they are there for the call's image.
        is_idle = re.search(_FOR_IMAGES, key) and ("ip_adapter_image" in takes or "image" not in takes)
        if re.search(_LEFT_OUT, key) or (is_optional and is_idle):
            continue
        if names := list(_classes(key, annotations.get(key))):
            chosen[key] = next((name for name in names if name in _PREFERRED), names[0])
        elif not is_optional:
            raise Unbuildable(f"its signature names no class that can be built for `{key}`")
    if "intermediate_timesteps" in takes:
        # No other scheduler takes them, whatever the annotation says.
        chosen["scheduler"] = "SCMScheduler"
    words = {*parameters, *takes, *chosen.values()}
    return needs.arguments(words) | {
        key: {name: starts.MODELS.get(name, {}) | needs.settings(name, words)} for key, name in chosen.items()
    }


def _classes(key: str, annotation: Any) -> Iterator[str]:
    """The names, as `class_named` reads them, of those that the annotation allows."""
    for each in typing.get_args(annotation):
        yield from _classes(key, each)
    if not isinstance(annotation, type):
        return
    name = _STAND_INS.get(annotation.__name__) or annotation.__name__.replace("PreTrainedModel", "Model")
    if "preprocess" in dir(annotation) or name == "CLIPImageProcessor":
        # The plain name gives the form that needs no torchvision, where that is missing.
        name = name.removesuffix("Pil")
    elif re.search(r"tokenizer|processor", key) and not issubclass(annotation, diffusers.ModelMixin):
        name = TOKENIZER
    if class_named(name):
        yield name
    elif annotation.__module__.startswith("diffusers.pipelines."):
        yield f"{annotation.__module__.removeprefix('diffusers.pipelines.')}.{name}"
