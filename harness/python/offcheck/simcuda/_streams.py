"""Puts the classes of `torch.cuda.streams` on torch's device-neutral stream and event."""

import importlib
from typing import Any

import torch

from offcheck.simcuda._gaps import missing

# Private, so its stubs are incomplete and change between releases.
_C: Any = torch._C

# How `next_stream` in native/order.cpp numbers the streams.
_STREAMS_PER_POOL, _PRIORITIES = 32, 4


class _Stream(torch.Stream):
    def __new__(cls, device: Any = None, priority: int = 0, **ids: int) -> Any:
        base: Any = super()
        if ids:
            return base.__new__(cls, **{name: int(value) for name, value in ids.items()})
        index = torch.cuda._utils._get_device_index(device, optional=True)
        return base.__new__(cls, torch.device("cuda", index), priority=priority)

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    native_handle: Any = cuda_stream

    @property
    def priority(self) -> int:
        return -(max(self.stream_id - 1, 0) // _STREAMS_PER_POOL % _PRIORITIES)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, 1 - _PRIORITIES


class _Event(torch.Event):
    def __new__(cls, enable_timing: bool = False, **_for_the_driver: bool) -> Any:
        base: Any = super()
        return base.__new__(cls, "cuda", enable_timing=enable_timing)

    @property
    def cuda_event(self) -> int:
        return self.event_id

    def elapsed_time(self, other: Any) -> float:
        """Simulated devices keep no clock. The inherited version refuses subclasses."""
        return 0.0

    ipc_handle = from_ipc_handle = staticmethod(missing("events that processes share"))


def replace() -> None:
    """Runs torch's module again, since a class cannot be given another base that is written in C."""
    streams: Any = torch.cuda.streams
    old = {name: getattr(streams, name) for name in ("Stream", "ExternalStream", "Event")}
    _C._CudaStreamBase, _C._CudaEventBase = _Stream, _Event
    importlib.reload(streams)
    # It refuses a build of torch without CUDA.
    del streams.Stream.__new__
    _C._cuda_getStreamFromExternal = missing("streams from outside torch")
    streams.ExternalStream.__new__ = staticmethod(_C._cuda_getStreamFromExternal)
    for name, cls in old.items():
        new = vars(torch.cuda)[name] = getattr(streams, name)
        # For code that imported the class before `install`.
        cls.__new__ = staticmethod(lambda _cls, *args, _new=new, **kwargs: _new(*args, **kwargs))
