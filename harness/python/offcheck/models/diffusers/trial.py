"""Trying a small form out."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from offcheck.models.diffusers.building import build
from offcheck.models.recipe import Unbuildable, make_inputs
from offcheck.wire import Json

_MOST_PARAMETERS = 20_000_000


def on_meta(cls: Any, config: Json) -> Any:
    with torch.device("meta"):
        return cls(cls.config_class(**config)) if hasattr(cls, "config_class") else cls(**config)


def check_size(cls: Any, config: Json) -> None:
    """A size that no rule knows could otherwise use up the memory."""
    with building():
        count = sum(each.numel() for each in on_meta(cls, config).parameters())
    if count > _MOST_PARAMETERS:
        raise Unbuildable(f"stays too large: {cls.__name__} keeps {count:,} parameters")


@contextmanager
def building() -> Iterator[None]:
    """A model's code may raise anything at all."""
    try:
        yield
    except Unbuildable:
        raise
    except Exception as error:
        raise Unbuildable(f"no small form builds: {brief(error)}") from error


def first_that_runs(architecture: str, config: Json, guesses: Iterable[Json]) -> int:
    """The place of the first of the inputs with which the plain model gives finite output."""
    with building():
        model = build(architecture, config)
    errors = []
    for place, inputs in enumerate(guesses):
        if (error := error_of(model, inputs)) is None:
            return place
        errors.append(brief(error))
    raise Unbuildable(f"no inputs fit: {errors[0]}")


def error_of(model: Any, inputs: Json) -> Exception | None:
    """None if the call gives finite output."""
    try:
        with torch.no_grad():
            outputs = list(_tensors(model(**make_inputs(inputs))))
    except Exception as error:
        return error
    if any(each.numel() for each in outputs) and all(each.isfinite().all() for each in outputs):
        return None
    return Unbuildable("its output is empty or not finite")


def _tensors(output: object) -> Iterator[torch.Tensor]:
    if isinstance(output, Mapping | list | tuple):
        for each in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors(each)
    elif hasattr(output, "__array__") and hasattr(output, "shape"):
        yield torch.as_tensor(output)


def brief(error: Exception) -> str:
    kind = "" if isinstance(error, Unbuildable) else f"{type(error).__name__}: "
    return f"{kind}{' '.join(str(error).split())}"[:160]
