"""Tensors and devices, to and from the wire. Elements travel as bits, and are never converted."""

import ctypes
import re

import torch
from torch import Tensor, nn

from offcheck.contract import DeviceMap, Target
from offcheck.wire import Json

DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f64": torch.float64,
    "fp8": torch.float8_e4m3fn,
    "int64": torch.int64,
    "int8": torch.int8,
    "bool": torch.bool,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
CPU = torch.device("cpu")


class UnusableResult(RuntimeError):
    """The library gave something of the right type that no right answer is, such as a meta tensor."""


def bits(tensor: Tensor) -> Tensor:
    """The same memory as integers, which a copy cannot round or make a quiet NaN of."""
    return tensor.detach().view(_INTEGERS[tensor.element_size()])


def decode(value: Json) -> Tensor:
    """A contiguous CPU tensor, in memory from torch's allocator so that it is counted."""
    tensor = torch.empty(value["shape"], dtype=DTYPES[value["dtype"]])
    data = bytes.fromhex(value["bytes"])
    if len(data) != tensor.nbytes:
        raise ValueError(f"{len(data)} bytes do not fill a {value['dtype']} tensor of shape {value['shape']}")
    if data:
        ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


def encode(tensor: Tensor) -> Json:
    if tensor.is_meta:
        raise UnusableResult("the tensor is on the meta device, and has no value")
    if tensor.dtype not in DTYPE_NAMES:
        raise UnusableResult(f"the tensor has the dtype {tensor.dtype}, which no tensor was given")
    dense = tensor if tensor.is_cpu and tensor.is_contiguous() else bits(tensor).cpu().contiguous()
    size = dense.nbytes
    # Libraries free a tensor by shrinking its storage, and reading that would crash the worker.
    if size and dense.untyped_storage().nbytes() < size:
        raise UnusableResult("the tensor's storage is smaller than its shape")
    data = ctypes.string_at(dense.data_ptr(), size) if size else b""
    return {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "bytes": data.hex()}


def create(spec: Json, device: torch.device, parameter: bool) -> Tensor:
    """Builds the protocol's `Tensor`."""
    value = spec["value"]
    if spec["meta"]:
        tensor = torch.empty(value["shape"], dtype=DTYPES[value["dtype"]], device="meta")
    else:
        tensor = decode(value)
    if not spec["contiguous"] and tensor.dim() > 1:
        tensor = _with_reversed_strides(tensor)
    if not spec["meta"]:
        tensor = tensor.to(device)
    if parameter:
        tensor = nn.Parameter(tensor, requires_grad=spec["requires_grad"])
    elif spec["requires_grad"]:
        tensor.requires_grad_()
    if spec["packed"]:
        vars(tensor)["is_packed"] = True
    return tensor


def _with_reversed_strides(tensor: Tensor) -> Tensor:
    order = list(reversed(range(tensor.dim())))
    result = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)
    if not tensor.is_meta:
        bits(result).copy_(bits(tensor))
    return result


def make_slices(model: nn.Module) -> None:
    """Each tensor becomes the second half of a larger one, as when a checkpoint has two of them fused."""
    for tensor in [*model.parameters(), *model.buffers()]:
        if tensor.is_contiguous() and not tensor.is_meta:
            tensor.data = torch.stack([torch.zeros_like(tensor), tensor.data])[1]


def decode_target(text: str) -> Target:
    return int(text.removeprefix("cuda:")) if text.startswith("cuda:") else text


def decode_map(device_map: dict[str, str]) -> DeviceMap:
    return {name: decode_target(target) for name, target in device_map.items()}


def encode_device(device: Target | torch.device) -> str:
    text = f"cuda:{device}" if isinstance(device, int) else str(device)
    if text in ("cpu", "cpu:0"):
        return "cpu"
    if text == "cuda":
        return "cuda:0"
    if not re.fullmatch(r"cuda:\d{1,2}", text):
        raise UnusableResult(f"{text!r} is not a device that anything can run on")
    return text


def encode_target(target: Target | torch.device) -> str:
    return "disk" if target == "disk" else encode_device(target)
