"""Checking what an adapter returned, and turning it into the protocol's `Answer`."""

import inspect
import reprlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from offcheck.adapter import Adapter
from offcheck.networks.containers import container_of, unpack
from offcheck.networks.values import encode, encode_device, encode_target
from offcheck.wire import Broken, Json


def expect(adapter: Adapter, method: str, result: object, holds: bool, wanted: str) -> None:
    """Raises `Broken`, with the method's file and line, unless `holds`."""
    if holds:
        return
    code = getattr(inspect.unwrap(getattr(adapter, method)), "__code__", None)
    place = f"{code.co_filename}:{code.co_firstlineno}" if code else type(adapter).__name__
    raise Broken(f"{place}: `{method}` must return {wanted}, not {reprlib.repr(result)}")


def _is_device(value: object) -> bool:
    return isinstance(value, (int, str, torch.device)) and not isinstance(value, bool)


def _is_dict(result: object, of: Callable[[object], bool]) -> bool:
    return isinstance(result, Mapping) and all(isinstance(key, str) and of(it) for key, it in result.items())


def output(result: object) -> Json:
    return {"output": {"value": encode(unpack(result)), "container": container_of(result)}}


def answer(adapter: Adapter, method: str, tag: str, result: Any) -> Json:
    check = partial(expect, adapter, method, result)
    if tag == "map":
        check(_is_dict(result, _is_device), 'a dict of names to devices, such as {"": 0}')
        return {tag: {name: encode_target(target) for name, target in result.items()}}
    if tag == "device":
        check(_is_device(result), "a device")
        return {tag: encode_device(result)}
    if tag == "flag":
        check(isinstance(result, bool), "True or False")
        return {tag: result}
    state = tensors(adapter, method, result)
    return {tag: {name: None if value.is_meta else encode(value) for name, value in state.items()}}


def tensors(adapter: Adapter, method: str, result: Any) -> dict[str, Tensor]:
    holds = _is_dict(result, lambda value: isinstance(value, Tensor))
    expect(adapter, method, result, holds, "a dict of names to tensors")
    return dict(result)
