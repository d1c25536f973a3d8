"""What is reported of a real model's tensors, which are too large to send."""

import hashlib
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from offcheck.adapter import Adapter
from offcheck.models.inside import class_of, inner_tensors, loose_tensors, scales_of
from offcheck.models.steps import root_of, tensors_in
from offcheck.wire import Json
from offcheck.worker.blame import Blame


def digest(tensor: Tensor) -> str | None:
    if type(tensor) is not Tensor and (inner := inner_tensors(tensor))[0] is not tensor:
        return _joined(inner)
    if tensor.is_meta:
        return None
    flat = tensor.detach().to_dense().cpu().resolve_conj().flatten()
    whole = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    data: Any = whole.view(torch.uint8).numpy() if whole.numel() else b""
    return hashlib.sha1(data, usedforsecurity=False).hexdigest()[:16]


def _joined(tensors: list[Tensor]) -> str | None:
    digests = [digest(each) for each in tensors]
    return None if None in digests else "+".join(map(str, digests))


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

    def gap(self, first: str, second: str) -> float | None:
        """The largest difference, unless it is not finite, or the outputs were another process's."""
        if not self._kept.keys() >= {first, second}:
            return None
        a, b = (self._kept[each].flatten().to(torch.complex128) for each in (first, second))
        alike = (a == b) | (a.isnan() & b.isnan())
        largest = (a - b).abs().masked_fill(alike, 0).max()
        return float(largest) if largest.isfinite() else None


@dataclass(frozen=True)
class Store:
    """What an adapter says of offloaded values."""

    adapter: Adapter
    blame: Blame | None
    """None after an edit, which may have put a store of its own in place that the adapter cannot read."""

    def look_up(self, root: nn.Module, name: str, value: bool) -> tuple[bool, Tensor | None]:
        """Whether the tensor is stored, and its value if that is wanted and can be read."""
        stored = None
        try:
            stored = self.adapter.stored(root, name)
            return bool(stored), stored.read() if stored and value else None
        except Exception as error:
            if self.blame:
                # It raises if the mistake is the adapter's. Any other error means that the value is lost.
                self.blame.failed_read(error)
            return bool(stored), None


def slots(model: Any, store: Store | None, values: bool, inside: bool) -> list[Json]:
    """Every parameter and buffer under each of its names. Without a store, the model is plain.

    To look `inside` is to report classes, attributes, scales, views, and tensors that are not registered.
    """
    root = root_of(model)
    with store.adapter.inspecting(root) if store else nullcontext():
        return list(_slots(root, store, values, inside))


def _slots(root: nn.Module, store: Store | None, values: bool, inside: bool) -> Iterator[Json]:
    storages: dict[object, str] = {}
    parameters = dict(root.named_parameters(remove_duplicate=False))
    registered = {**parameters, **dict(root.named_buffers(remove_duplicate=False))}
    for name, tensor in (registered | (loose_tensors(root) if inside else {})).items():
        stored, value = store.look_up(root, name, values) if store and name in registered else (False, None)
        # A wrapper is only where it says if all that it holds is there.
        inner = inner_tensors(tensor)
        held = next((each for each in inner if each.device != tensor.device), inner[0])
        storage: object = name
        if not held.is_meta and held.numel() > 0 and held.layout == torch.strided:
            # Not for any model, since all that is mapped from one checkpoint may have one storage.
            storage = held.device, (held.untyped_storage() if inside else held).data_ptr()
        slot = summary(name, tensor, tensor if values and not stored else value) | {
            "parameter": name in parameters,
            "device": None if held.is_meta else str(held.device),
            "stored": stored,
            "tie": storages.setdefault(storage, name),
        }
        yield slot | {"class": class_of(tensor), "scales": _joined(scales_of(root, name))} if inside else slot
