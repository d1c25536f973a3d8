"""The ways to run a real model besides its plain forward."""

import copy
import inspect
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from offcheck.models.steps import forward, moved, root_of, tensors_in

_ENTRY_POINT = re.compile(r"(en|de)code(_\w+)?|embed\w*|get_\w+_features")


def train(model: Any, inputs: Mapping[str, Any]) -> Any:
    """A forward in training mode."""
    modes = {module: module.training for module in root_of(model).modules()}
    root_of(model).train()
    try:
        return forward(model, inputs)
    finally:
        for module, mode in modes.items():
            module.training = mode


def call(model: Any, fresh: Any, inputs: Mapping[str, Any], device: str, options: Mapping[str, Any]) -> Any:
    args, kwargs = arguments_for(fresh.to(device), options["method"], inputs)
    return getattr(model, options["method"])(*args, **kwargs)


def arguments_for(plain: Any, method: str, inputs: Mapping[str, Any]) -> Any:
    """What the forward of a model that can be spared gives a method, or else the inputs that it names."""
    calls, own = [], getattr(plain, method)

    def spy(*args: Any, **kwargs: Any) -> Any:
        calls.append(copy.deepcopy((args, kwargs)))
        return own(*args, **kwargs)

    setattr(plain, method, spy)
    forward(plain, copy.deepcopy(inputs))
    delattr(plain, method)
    named = {name: inputs[name] for name in inspect.signature(own).parameters if name in inputs}
    return calls[0] if calls else ((), named) if named else ([next(iter(inputs.values()))], {})


def methods_of(model: Any, inputs: Mapping[str, Any]) -> list[str]:
    """The public methods that run a layer. A library's classes have helpers too, so there names count."""
    if not isinstance(model, nn.Module):
        return []
    names = {
        name
        for cls in type(model).__mro__
        for name, value in vars(cls).items()
        if inspect.isfunction(value) and not name.startswith("_") and name not in ("forward", "generate")
        if _ENTRY_POINT.fullmatch(name) or not _is_of_a_library(cls)
    }
    return [name for name in sorted(names) if _runs_a_layer(model, name, inputs)]


def _is_of_a_library(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in (
        "torch",
        "transformers",
        "diffusers",
        "peft",
        "huggingface_hub",
    )


def _runs_a_layer(model: nn.Module, method: str, inputs: Mapping[str, Any]) -> bool:
    with suppress(Exception):
        spare, ran = copy.deepcopy(model), []
        args, kwargs = arguments_for(spare, method, moved(inputs, "cpu", next(model.parameters()).dtype))
        for layer in spare.modules():
            if layer._parameters:
                layer.register_forward_hook(lambda module, *_: ran.append(module))
        return any(True for _ in tensors_in(getattr(spare, method)(*args, **kwargs))) and bool(ran)
    return False
