"""Models and edits that a user's function gives."""

import copy
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from offcheck.importing import BadInput
from offcheck.importing.sources import find_function
from offcheck.models.recipe import make_inputs
from offcheck.models.steps import arguments, dtype_of, forward, moved, root_of
from offcheck.wire import Json

FOR_SURGERY = ("fresh", "folder")
"""What a user's edit may ask for besides the model."""


def is_function(source: str) -> bool:
    named = re.fullmatch(r".+:\w+", source) or source.endswith(".py")
    return bool(named) and not source.lower().startswith("type:") and not Path(source).is_dir()


@cache
def function_at(source: str) -> Callable[..., Any]:
    place, _, name = source.rpartition(":")
    if not re.fullmatch(r"\w+", name) or not place:
        raise BadInput(f"name the function too, as in {source.removesuffix(':')}:function")
    if place.endswith(".py") and not Path(place).is_file():
        raise BadInput(f"there is no file {place}")
    try:
        return find_function(place, name)
    except BadInput:
        raise
    except (Exception, SystemExit) as error:
        raise BadInput(f"cannot load {place}: {type(error).__name__}: {error}") from error


def check_surgery(source: str) -> None:
    try:
        function = function_at(source)
        inspect.signature(function).bind(None, **arguments(function, dict.fromkeys(FOR_SURGERY), skip=1))
    except TypeError:
        raise BadInput(f"{source} must take the model, and may take `fresh` and `folder`") from None


def model_from(function: Callable[[], Any]) -> tuple[Any, Any]:
    """The model, and its inputs if the function gives any."""
    torch.manual_seed(0)
    made = function()
    model, inputs = made if isinstance(made, tuple) else (made, None)
    root_of(model).eval()
    return model, inputs


def build(source: str) -> tuple[Any, Any]:
    function = function_at(source)
    try:
        model, inputs = model_from(function)
        if not isinstance(inputs, (Mapping, type(None))):
            raise TypeError(f"the inputs are a {type(inputs).__name__}")
    except (Exception, SystemExit) as error:
        wanted = "it must return a module, or a module and a dict of its inputs"
        raise BadInput(f"cannot build {source} ({wanted}): {type(error).__name__}: {error}") from error
    if any(tensor.device.type != "cpu" for tensor in root_of(model).parameters()):
        raise BadInput(f"{source} must return a plain model with its weights on the CPU, to compare with")
    return model, inputs


def can_copy(model: Any) -> bool:
    with suppress(Exception):
        return copy.deepcopy(model) is not model
    return False


def guess_inputs(source: str, model: Any) -> Json:
    copies = can_copy(model)
    for inputs in _guesses(model):
        with suppress(Exception):
            spare = copy.deepcopy(model) if copies else build(source)[0]
            forward(spare, moved(make_inputs(inputs), "cpu", dtype_of(model)))
            return inputs
    raise BadInput(f"no input was found that {source} takes: return the model and a dict of its inputs")


def _guesses(model: Any) -> Iterator[Json]:
    if hasattr(model, "config_class"):
        from offcheck.models.transformers import inputs_for

        yield from inputs_for(model)
    for name in list(inspect.signature(getattr(model, "forward", model)).parameters)[:1]:
        for layer in root_of(model).modules():
            if isinstance(layer, nn.Embedding):
                yield {name: {"tensor": [[index % layer.num_embeddings for index in range(1, 9)]]}}
            elif isinstance(layer, nn.Linear):
                yield {name: {"randn": [2, 4, layer.in_features]}}
                yield {name: {"randn": [2, layer.in_features]}}
            elif isinstance(layer, (nn.Conv1d, nn.Conv2d, nn.Conv3d)):
                yield {name: {"randn": [2, layer.in_channels, *[32] * len(layer.kernel_size)]}}
