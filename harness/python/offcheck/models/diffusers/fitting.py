"""Making a pipeline's small components fit each other, by running it and resizing the layer that fails."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import nn

from offcheck.models.diffusers.building import build, class_named
from offcheck.models.diffusers.inputs import TEXT_WIDTH
from offcheck.models.diffusers.shrinking import defaults
from offcheck.models.diffusers.trial import brief, building, error_of, on_meta
from offcheck.models.recipe import Unbuildable
from offcheck.models.steps import root_of
from offcheck.wire import Json

_INPUT_WIDTHS = (
    *("in_channels", "in_visual_dim", "latent_channels", "conditioning_channels", "vace_in_channels"),
    *("pooled_projection_dim", "projection_class_embeddings_input_dim", *TEXT_WIDTH),
)
_MOST_CHANGES = 3
# Counted and not timed, so that every machine finds the same recipe.
_MOST_CALLS = 20_000
_MOST_ELEMENTS = 1_500_000


class _TooMuch(Unbuildable):
    """It ends the search, since the other guesses would take as long to end the same way."""


def fitted(architecture: str, start: Json, guesses: list[Json]) -> tuple[Json, Json]:
    """The components, and the first of the inputs with which they can be made to run."""
    with building():
        first = build(architecture, start)
    reasons = {}
    for place, inputs in enumerate(guesses):
        config, pipeline = start, first
        for _ in range(_MOST_CHANGES + 1):
            with _little_work():
                error = error_of(pipeline, inputs)
            if error is None:
                return config, inputs
            if isinstance(error, _TooMuch):
                raise error
            reasons[place] = brief(error)
            if not (change := _change(pipeline, config, error)):
                break
            config = config | change
            with building():
                pipeline = build(architecture, config)
    raise Unbuildable(f"no inputs fit: {reasons[0]}")


@contextmanager
def _little_work() -> Iterator[None]:
    """Some pipelines enlarge an image, or take many steps, whatever they are told."""
    calls = 0

    def count(module: nn.Module, inputs: tuple[Any, ...]) -> None:
        nonlocal calls
        calls += 1
        if calls > _MOST_CALLS:
            raise _TooMuch(f"its call stays too long: it calls over {_MOST_CALLS:,} modules")
        if any(isinstance(each, torch.Tensor) and each.numel() > _MOST_ELEMENTS for each in inputs):
            raise _TooMuch(f"its call stays too large: a tensor has over {_MOST_ELEMENTS:,} elements")

    with nn.modules.module.register_module_forward_pre_hook(count):
        yield


def _change(pipeline: Any, config: Json, error: Exception) -> Json | None:
    """The component whose layer got an input of another width, with the setting that gives it that width."""
    paths = {module: path for path, module in root_of(pipeline).named_modules()}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        # In a `forward`, the first variables are the module and its input.
        layer, given, *_ = (*frame.f_locals.values(), None, None)
        if (
            isinstance(layer, nn.Module)
            and isinstance(given, torch.Tensor)
            and _width(layer)
            and given.ndim > 1
        ):
            key, _, path = paths.get(layer, "").partition(".")
            wanted = given.shape[1 if hasattr(layer, "in_channels") else -1]
            if key and wanted != _width(layer):
                ((name, settings),) = config[key].items()
                found = _setting(class_named(name), settings, path, _width(layer), wanted)
                return found and {key: {name: settings | found}}
    return None


def _width(layer: Any) -> int:
    """Of the input of a linear layer, a convolution or a norm."""
    weight = getattr(layer, "weight", None)
    return weight.shape[:2][-1] if isinstance(weight, torch.Tensor) and weight.ndim else 0


def _setting(cls: Any, settings: Json, path: str, width: int, wanted: int) -> Json | None:
    """The layer's width is taken to grow in step with one setting, and doubling each shows which."""
    current = defaults(cls) | settings
    for name in _INPUT_WIDTHS:
        if type(value := current.get(name)) is not int:
            continue
        with suppress(Exception):
            growth = _width(on_meta(cls, settings | {name: 2 * value}).get_submodule(path)) - width
            if growth and (wanted - width) * value % growth == 0:
                found = {name: value + (wanted - width) * value // growth}
                # More inputs are conditions, which the model does not predict.
                follows = name == "in_channels" and current.get("out_channels", 0) is None
                return found | ({"out_channels": value} if follows else {})
    return None
