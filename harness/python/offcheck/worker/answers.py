"""Checking what an adapter returned, and turning it into the protocol's `Answer`."""

import inspect
import reprlib
from collections.abc import Mapping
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


def output(result: object) -> Json:
    return {"output": {"value": encode(unpack(result)), "container": container_of(result)}}


def device_map(adapter: Adapter, method: str, result: Any) -> Json:
    holds = isinstance(result, Mapping) and all(
        isinstance(k, str) and _is_device(v) for k, v in result.items()
    )
    expect(adapter, method, result, holds, 'a dict of names to devices, such as {"": 0}')
    return {"map": {name: encode_target(target) for name, target in result.items()}}


def device(adapter: Adapter, method: str, result: Any) -> Json:
    expect(adapter, method, result, _is_device(result), "a device")
    return {"device": encode_device(result)}


def flag(adapter: Adapter, method: str, result: object) -> Json:
    expect(adapter, method, result, isinstance(result, bool), "True or False")
    return {"flag": result}


def tensors(adapter: Adapter, method: str, result: Any) -> dict[str, Tensor]:
    holds = isinstance(result, Mapping) and all(
        isinstance(name, str) and isinstance(value, Tensor) for name, value in result.items()
    )
    expect(adapter, method, result, holds, "a dict of names to tensors")
    return dict(result)


def state(adapter: Adapter, method: str, result: object) -> Json:
    found = tensors(adapter, method, result)
    return {"state": {name: None if value.is_meta else encode(value) for name, value in found.items()}}
