"""Looking at the checkpoint that a step has saved. Scripts hold copies of these functions."""

import copy
import json
from collections.abc import Collection, Mapping
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from offcheck.contract import Declined
from offcheck.models.steps import dtype_of, forward, moved, saved_in, tensors_in

_ROUNDINGS = 32
"""A step that keeps the outputs rounds the weights a few times, and the model then rounds other sums."""


def result_of(saved: Any) -> dict[str, Any]:
    """All that must be as the twin's: the tensors, and the settings."""
    files = (file for file in Path(saved.folder).glob("config.json"))
    settings = {file.name: json.loads(file.read_bytes()) for file in files}
    return saved_in(saved.folder) | settings


def unwritten(folder: str, before: Mapping[str, Tensor], patterns: Collection[str]) -> str | None:
    """The first tensor that has gained a NaN, or else the first pattern under which nothing is new."""

    def is_new(name: str, value: Tensor) -> bool:
        if (old := before.get(name)) is None or old.shape != value.shape:
            return bool(value.double().any())
        return not old.to(value.dtype).double().equal(value.double())

    state = saved_in(folder)
    for name, value in state.items():
        if value.double().isnan().any() and not (name in before and before[name].double().isnan().any()):
            return name
    for pattern in patterns:
        if not any(is_new(name, value) for name, value in state.items() if fnmatch(name, pattern)):
            return pattern
    return None


def loaded_again(saved: Any, cls: Any, dtype: torch.dtype) -> Any:
    """The model, and the report of what it has missed in the checkpoint or had no use for."""
    if saved.load:
        return saved.load(saved.folder)
    return cls.from_pretrained(saved.folder, dtype=dtype, device_map="cpu", output_loading_info=True)


def drift(source: Any, inputs: Any, outputs: Any) -> dict[str, Any] | None:
    """The output that is furthest from the source's, measured in what rounding alone does to the source.

    A difference is the median one, since rounding may send a token to another expert.
    """

    def outputs_of(model: Any) -> dict[str, Tensor]:
        return dict(tensors_in(forward(model, moved(inputs, "cpu", dtype_of(model)))))

    def gap(first: Tensor, second: Tensor) -> float:
        differences = (first.cpu().double() - second.cpu().double()).abs()
        return float(differences.nan_to_num(nan=1e300, posinf=1e300).median())

    wanted = outputs_of(source)
    # Every weight moves by one rounding of its dtype.
    shaken, generator = copy.deepcopy(source), torch.Generator().manual_seed(0)
    for weight in (each for each in shaken.parameters() if each.is_floating_point()):
        signs = torch.randint(2, weight.shape, generator=generator) * 2 - 1
        weight.data = (weight.double() * (1 + signs * torch.finfo(weight.dtype).eps)).to(weight.dtype)
    noisy = outputs_of(shaken)
    found: list[dict[str, Any]] = []
    for name, value in tensors_in(outputs):
        margin = _ROUNDINGS * gap(wanted[name], noisy[name]) if name in wanted else 0
        # Within a margin as large as the output itself, anything would pass.
        if margin and margin < gap(wanted[name], 0 * wanted[name]):
            found.append({"name": name, "by": gap(wanted[name], value), "margin": margin})
    return max(found, key=lambda each: each["by"] / each["margin"], default=None)


def flaws_of(saved: Any, cls: Any, dtype: torch.dtype, original: str | None, inputs: Any) -> dict[str, Any]:
    """What no twin can tell, since the same may have gone wrong there. `original` is the source's folder."""
    before, outputs = saved_in(original) if original else {}, saved.outputs
    found: dict[str, Any] = {"unwritten": unwritten(saved.folder, before, saved.changes)}
    try:
        model, report = loaded_again(saved, cls, dtype)
    except Declined as reason:
        found["unloaded"] = str(reason)
    else:
        found |= {kind: min(report[f"{kind}_keys"], default=None) for kind in ("missing", "unexpected")}
        if not found["missing"]:
            found["untied"] = untied(model)
            own = forward(model, moved(inputs, "cpu", model.dtype))
            outputs = own if outputs is None else outputs
    if saved.source is not None and outputs is not None:
        found["drift"] = drift(saved.source, inputs, outputs)
    return found


def untied(model: Any) -> list[str] | None:
    """Two tensors that the settings tie, and that have other values. A loader may keep either."""
    declared: Any = getattr(model, "get_expanded_tied_weights_keys", dict)().items()
    state = model.state_dict()
    pairs = ([name, other] for name, other in declared if name in state and other in state)
    return next((pair for pair in pairs if not state[pair[0]].equal(state[pair[1]])), None)
