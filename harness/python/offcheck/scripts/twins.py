"""What the script of a real model calls to compare it with its twin. A script holds a copy of each."""

import runpy
import sys
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from offcheck.models.inside import class_of, inner_tensors, loose_tensors, scales_of
from offcheck.models.steps import root_of, tensors_in


@cache
def users_file(file: Path) -> dict[str, Any]:
    return runpy.run_path(str(file))


def users_function(source: str) -> Any:
    place, _, name = source.rpartition(":")
    sys.path.insert(0, str(Path(place).resolve().parent))
    return (
        users_file(Path(place).resolve())[name]
        if place.endswith(".py")
        else getattr(import_module(place), name)
    )


def compare(name: str, wanted: Tensor | None, found: Tensor | None) -> None:
    if wanted is None or found is None or found.is_meta:
        sys.exit(f"BUG: only one of the model and its twin has a value for {name}")
    compare_all(name, inner_tensors(wanted), inner_tensors(found))


def compare_all(name: str, wanted: list[Tensor], found: list[Tensor]) -> None:
    if any(each.is_meta for each in found):
        sys.exit(f"BUG: there is no value in {name}")
    try:
        torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True, check_device=False)
    except AssertionError as error:
        sys.exit(f"BUG: {name} is not the twin's. {error}")


def check_result(expected: Any, observed: Any, name: str | None) -> None:
    if name is not None:
        compare(
            name or "the output", dict(tensors_in(expected)).get(name), dict(tensors_in(observed)).get(name)
        )
    elif type(expected) is not type(observed):
        sys.exit(f"BUG: the output is a {type(observed)}, and the twin's a {type(expected)}")


def check_flaws(flaws: dict[str, Any]) -> None:
    meanings = {
        "unwritten": "has a NaN, or nothing new, in",
        "missing": "lacks",
        "unexpected": "has a tensor that its model lacks:",
        "untied": "ties two tensors that differ:",
    }
    for kind, meaning in meanings.items():
        if flaws.get(kind):
            sys.exit(f"BUG: the checkpoint {meaning} {flaws[kind]}")
    if (drift := flaws.get("drift")) and drift["by"] > drift["margin"]:
        sys.exit(f"BUG: the outputs differ from the source's by more than rounding explains: {drift}")


def check_accelerated(observed: Any) -> None:
    if not any(each.is_cuda for _, each in tensors_in(observed)):
        sys.exit("BUG: the model now computes on the CPU")


def last_written(folder: str) -> dict[Path, int]:
    return {file: file.stat().st_mtime_ns for file in Path(folder).rglob("*") if file.is_file()}


def slot(model: Any, name: str) -> Any:
    root = root_of(model)
    registered = [*root.named_parameters(remove_duplicate=False), *root.named_buffers(remove_duplicate=False)]
    return (loose_tensors(root) | dict(registered)).get(name)


def check_class(twin: Any, model: Any, name: str) -> None:
    wanted, found = class_of(slot(twin, name)), class_of(slot(model, name))
    if found != wanted:
        sys.exit(f"BUG: {name} is a {found}, and the twin's is a {wanted}")


def check_scales(twin: Any, model: Any, name: str) -> None:
    compare_all(f"the scales of {name}", scales_of(root_of(twin), name), scales_of(root_of(model), name))


def check_tensor(twin: Any, model: Any, name: str, values: bool) -> None:
    wanted, found = slot(twin, name), slot(model, name)
    if values or wanted is None or found is None:
        compare(name, wanted, found)
        if left := [each.device for each in (found, *inner_tensors(found)) if not each.is_cpu]:
            sys.exit(f"BUG: {name} is left on {left[0]}")
    elif (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
        sys.exit(
            f"BUG: {name} is {found.dtype} {found.shape}, and the twin's is {wanted.dtype} {wanted.shape}"
        )


def check_stored(twin: Any, model: Any, adapter: Any, name: str) -> None:
    with adapter.inspecting(root_of(model)):
        stored = adapter.stored(root_of(model), name)
        compare(name, slot(twin, name), stored.read() if stored else slot(model, name))


def check_tie(model: Any, name: str, other: str) -> None:
    if slot(model, name).untyped_storage().data_ptr() != slot(model, other).untyped_storage().data_ptr():
        sys.exit(f"BUG: {name} is no longer tied to {other}")


def check_placeholder(model: Any, name: str, offloaded: bool) -> None:
    if slot(model, name).is_meta != offloaded:
        wanted = "offloaded" if offloaded else "resident"
        sys.exit(f"BUG: {name} is on {slot(model, name).device}, and should be {wanted}")
