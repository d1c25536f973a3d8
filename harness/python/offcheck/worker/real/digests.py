"""What is reported of a real model's tensors, which are too large to send."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from offcheck.adapter import Adapter
from offcheck.models.steps import root_of, tensors_in
from offcheck.wire import Json


def digest(tensor: Tensor) -> str | None:
    if tensor.is_meta:
        return None
    flat = tensor.detach().to_dense().cpu().resolve_conj().flatten()
    whole = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    data: Any = whole.view(torch.uint8).numpy() if whole.numel() else b""
    return hashlib.sha1(data, usedforsecurity=False).hexdigest()[:16]


def summary(name: str, tensor: Tensor, value: Tensor | None) -> Json:
    dtype = str(tensor.dtype).removeprefix("torch.")
    known = None if value is None else digest(value)
    return {"name": name, "dtype": dtype, "shape": [*tensor.shape], "digest": known}


class Outputs:
    """Keeps what the forwards of one model returned, so that two can be compared by their digests."""

    def __init__(self) -> None:
        self._kept: dict[str, Tensor] = {}

    def describe(self, result: Any, keep: bool) -> list[Json]:
        found = [(summary(name, tensor, tensor), tensor) for name, tensor in tensors_in(result)]
        for described, tensor in found:
            if keep and described["digest"] and described["digest"] not in self._kept:
                self._kept[described["digest"]] = tensor.detach().to_dense().to("cpu", copy=True)
        return [described for described, _ in found]

    def gap(self, first: str, second: str) -> Json:
        """The largest difference, unless it is not finite, and the largest magnitude in the first."""
        a, b = (self._kept[each].flatten().to(torch.complex128) for each in (first, second))
        alike = (a == b) | (a.isnan() & b.isnan())
        largest = (a - b).abs().masked_fill(alike, 0).max()
        # Masks hold the lowest finite number, which says nothing of the scale.
        scale = a.abs().masked_fill(~(a.abs() < 1e4), 0).max()
        return {"largest": largest.item() if largest.isfinite() else None, "scale": scale.item()}


def slots(model: Any, adapter: Adapter | None, values: bool) -> list[Json]:
    """Every parameter and buffer under each of its names. Without an adapter, the model is plain."""
    root = root_of(model)
    if adapter is None:
        return list(_slots(root, None, values))
    with adapter.inspecting(root):
        return list(_slots(root, adapter, values))


def _slots(root: nn.Module, adapter: Adapter | None, values: bool) -> Iterator[Json]:
    storages: dict[object, str] = {}
    for parameter, named in ((True, root.named_parameters), (False, root.named_buffers)):
        for name, tensor in named(remove_duplicate=False):
            stored, value = None, tensor if values else None
            # A user's edit may have put a store of its own in place, which the adapter cannot read.
            with suppress(Exception):
                if stored := adapter and adapter.stored(root, name):
                    value = None
                    value = stored.read() if values else None
            is_real = not tensor.is_meta and tensor.numel() > 0 and tensor.layout == torch.strided
            yield summary(name, tensor, value) | {
                "parameter": parameter,
                "device": None if tensor.is_meta else str(tensor.device),
                "stored": bool(stored),
                "tie": storages.setdefault((tensor.device, tensor.data_ptr()) if is_real else name, name),
            }
