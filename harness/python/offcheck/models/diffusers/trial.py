"""Trying a small form out."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from offcheck.models.diffusers.building import build
from offcheck.models.recipe import Unbuildable, make_inputs
from offcheck.wire import Json

_MOST_PARAMETERS = 20_000_000


def check_size(architecture: str, config: Json, cls: Any) -> None:
    """A size that no rule knows could otherwise use up the memory."""
    try:
        with torch.device("meta"):
            model = cls(cls.config_class(**config)) if hasattr(cls, "config_class") else cls(**config)
    except Exception as error:
        raise Unbuildable(f"no small form builds: {_brief(error)}") from error
    count = sum(each.numel() for each in model.parameters())
    if count > _MOST_PARAMETERS:
        raise Unbuildable(f"stays too large: {architecture} keeps {count:,} parameters")


def first_that_runs(architecture: str, config: Json, guesses: Iterable[Json]) -> int:
    """The place of the first of the inputs with which the plain model gives finite output."""
    try:
        model = build(architecture, config)
    except Exception as error:
        raise Unbuildable(f"no small form builds: {_brief(error)}") from error
    reasons = []
    for place, inputs in enumerate(guesses):
        try:
            with torch.no_grad():
                outputs = list(_tensors(model(**make_inputs(inputs))))
        except Exception as error:
            reasons.append(_brief(error))
            continue
        if any(each.numel() for each in outputs) and all(each.isfinite().all() for each in outputs):
            return place
        reasons.append("its output is empty or not finite")
    raise Unbuildable(f"no inputs fit: {reasons[0]}")


def _tensors(output: object) -> Iterator[torch.Tensor]:
    if isinstance(output, Mapping | list | tuple):
        for each in output.values() if isinstance(output, Mapping) else output:
            yield from _tensors(each)
    elif hasattr(output, "__array__") and hasattr(output, "shape"):
        yield torch.as_tensor(output)


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:160]
