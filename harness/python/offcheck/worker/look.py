"""Describing a model between actions, as the protocol's `Snapshot`."""

from collections.abc import Callable, Iterator

from torch import Tensor, nn

from offcheck.adapter import Adapter
from offcheck.contract import Stored
from offcheck.networks.hooked import signs
from offcheck.networks.values import DTYPE_NAMES, encode, encode_device
from offcheck.wire import Json
from offcheck.worker.answers import expect
from offcheck.worker.blame import Blame

Locate = Callable[[Tensor], str | None]
"""Says where in shared memory a tensor is."""


def snapshot(
    model: nn.Module, adapter: Adapter, blame: Blame, values: bool, locate: Locate | None = None
) -> Json:
    tensors, hooked = {}, {}
    with adapter.inspecting(model):
        for path, module in model.named_modules(remove_duplicate=False):
            if found := signs(module):
                hooked[path] = ", ".join(found)
            for name, role, slot in _slots(module):
                full_name = f"{path}.{name}" if path else name
                seen = tensors[full_name] = _slot(role, slot)
                try:
                    _read(seen, slot, adapter.stored(model, full_name), adapter, values, locate)
                except Exception as error:
                    seen["error"] = blame.failed_read(error)
    return {"tensors": tensors, "hooked": hooked}


def _slots(module: nn.Module) -> Iterator[tuple[str, str, Tensor]]:
    # Parameters come last and so win, as they do in getattr, if a library registers a name as both.
    for name, buffer in module._buffers.items():
        if buffer is not None:
            yield name, "non-persistent" if name in module._non_persistent_buffers_set else "buffer", buffer
    for name, parameter in module._parameters.items():
        if parameter is not None:
            yield name, "parameter", parameter


def _slot(role: str, slot: Tensor) -> Json:
    meta = slot.is_meta
    seen = {
        "role": role,
        "device": None if meta else "cpu" if slot.is_cpu else encode_device(slot.device),
        "dtype": DTYPE_NAMES.get(slot.dtype),
        "shape": list(slot.shape),
        "requires_grad": slot.requires_grad,
        "storage": None if meta or slot.numel() == 0 else slot.data_ptr(),
        "rest": "nowhere" if meta else "resident",
    }
    if seen["dtype"] is None:
        # The protocol has no word for it, so any will do beside the error.
        seen.update(dtype="int8", error=f"the slot has the dtype {slot.dtype}, which no tensor was given")
    return seen


def _read(
    seen: Json, slot: Tensor, stored: Stored | None, adapter: Adapter, values: bool, locate: Locate | None
) -> None:
    if stored is None:
        if values and not slot.is_meta:
            seen["value"] = encode(slot)
        return
    expect(adapter, "stored", stored, isinstance(stored, Stored), "a Stored or None")
    expect(adapter, "stored", stored.tier, stored.tier in ("cpu", "disk"), 'the tier "cpu" or "disk"')
    seen["rest"] = stored.tier
    if not values:
        return
    value = stored.read()
    expect(adapter, "stored", value, isinstance(value, Tensor), "a Stored whose `read` gives a tensor")
    seen["value"] = encode(value)
    if locate and stored.tier == "cpu":
        seen["shared"] = locate(value)
    loaded = slot if stored.loaded is None else stored.loaded()
    if loaded is not None and not loaded.is_meta:
        seen["loaded"] = encode(loaded)
