"""Simulated CUDA devices for an unmodified torch, on a machine without a GPU.

    import offcheck.simcuda
    offcheck.simcuda.install(2)  # before importing accelerate, transformers or diffusers

`docs/reference/simulator.md` describes them and their limits, and `docs/reference/races.md` how they
find races between streams. Importing this does not import torch.
"""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from offcheck.simcuda import _library, _races
from offcheck.simcuda._library import SimulatorError
from offcheck.simcuda._races import Access, Frame, Race, Storage, Stream, Wait

__all__ = [
    "Access",
    "Frame",
    "Race",
    "SimulatorError",
    "Storage",
    "Stream",
    "Usage",
    "Wait",
    "allocations",
    "device_usage",
    "disarm",
    "fail_allocation",
    "host_usage",
    "install",
    "observing",
    "reset_peaks",
    "reset_races",
    "set_address_reuse",
    "take_races",
    "track_races",
]

# Bytes per device, as in Rust. Only what is in use costs memory or address space.
DEFAULT_CAPACITY = 8 << 30


class Usage(NamedTuple):
    """Bytes of tensor storage, as requested and not rounded. `peak` is since `reset_peaks`."""

    live: int
    peak: int


class _Installation(NamedTuple):
    library: ctypes.CDLL
    devices: int


_installation: _Installation | None = None


def install(count: int = 2, capacity: int = DEFAULT_CAPACITY) -> None:
    """Give this process `count` simulated CUDA devices (1 to 8) of `capacity` bytes each, for good.

    Call it before anything uses CUDA, and before importing libraries that look for a GPU. Real GPUs
    and Triton are hidden. The first call for a given torch compiles a small library. A second call with
    the same arguments does nothing, and one with others raises `SimulatorError`, as does any other failure.
    """
    global _installation
    if not 0 <= capacity < 1 << 63:
        raise _library.unavailable(f"{capacity} bytes is not a capacity")
    library = _installation.library if _installation else _library.load()
    if failure := library.offcheck_simcuda_install(count, capacity):
        raise _library.unavailable(failure.decode(errors="replace"))
    if _installation:
        return

    from offcheck.simcuda import _torch_cuda

    # The library has set this too, but `os.environ` is a copy, and children are often given that.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Otherwise transformers fetches real CUDA kernels once it sees a GPU.
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    # Its kernels need the driver. A library that cannot import it takes its plain path.
    sys.modules.setdefault("triton", None)  # type: ignore[arg-type]
    _torch_cuda.attach(library, count, capacity)
    library.offcheck_simcuda_reset_peaks()
    _installation = _Installation(library, count)


def _grow_to(count: int) -> None:
    """Add devices, for a worker that learns from its adapter how many it needs."""
    global _installation
    from offcheck.simcuda import _torch_cuda

    assert _installed().devices <= count <= 8
    _installed().library.offcheck_simcuda_grow_to(count)
    _torch_cuda.recount(count)
    _installation = _installed()._replace(devices=count)


def device_usage(index: int) -> Usage:
    """Tensor bytes on `cuda:index`."""
    if not 0 <= index < _installed().devices:
        raise SimulatorError(f"there is no simulated device cuda:{index}")
    usage = _installed().library.offcheck_simcuda_device_usage(index)
    return Usage(usage.live, usage.peak)


def host_usage() -> Usage:
    """Tensor bytes that torch has allocated on the host since `install`, pinned or not."""
    usage = _installed().library.offcheck_simcuda_host_usage()
    return Usage(usage.live, usage.peak)


def reset_peaks() -> None:
    """Lower every peak, the host's too, to what is live now."""
    _installed().library.offcheck_simcuda_reset_peaks()


def allocations() -> int:
    """How many allocations have been attempted on all devices together. It never decreases.

    A tensor of zero bytes needs none.
    """
    return int(_installed().library.offcheck_simcuda_allocations())


def _traffic() -> dict[str, int]:
    """The bytes that have been allocated anywhere, and copied between devices. They never decrease."""
    total = _installed().library.offcheck_simcuda_traffic
    return {name: total(kind) for kind, name in enumerate(("allocated", "to_devices", "to_host"))}


def fail_allocation(nth: int) -> None:
    """Make one device allocation raise `torch.OutOfMemoryError`: the `nth` from now on any device.

    0 is the next one. This replaces an earlier request.
    """
    if nth < 0:
        raise ValueError(f"nth must be 0 or more, not {nth}")
    _installed().library.offcheck_simcuda_fail_allocation(nth)


def disarm() -> bool:
    """Withdraw the request of `fail_allocation`, and say whether it fired."""
    return bool(_installed().library.offcheck_simcuda_disarm())


def set_address_reuse(reuse: Literal["immediate", "never"]) -> None:
    """Choose when freed host and device addresses come back, and forget earlier allocations and frees.

    With "immediate", the next request of the same size gets the address that was freed last. With
    "never", no address comes back before the next call. Call it at the start of every case: each call
    also takes back the addresses that were held aside since the last. A tensor from before the call
    passes its address to no tensor until the next call.
    """
    if reuse not in ("immediate", "never"):
        raise ValueError(f'reuse must be "immediate" or "never", not {reuse!r}')
    _installed().library.offcheck_simcuda_set_address_reuse(reuse == "immediate")


def _hold_freed(on: bool) -> None:
    """What is freed while this is on does not come back before the next `set_address_reuse`."""
    _installed().library.offcheck_simcuda_hold_freed(on)


def track_races(on: bool = True) -> None:
    """Start or stop looking for races between streams. It is off after `install`.

    What happened while it was off counts as finished. The races found so far stay until they are taken.
    """
    library = _installed().library
    from offcheck.simcuda import _host_reads

    _host_reads.watch(library if on else None)
    library.offcheck_simcuda_track_races(on)


def reset_races() -> None:
    """Forget the races found, and count all work so far as finished. Call it at the start of every case."""
    _installed().library.offcheck_simcuda_reset_races()


def take_races() -> list[Race]:
    """The races found since the last call, in the order found, and one for each pair of lines.

    It adds no order: work that was unfinished still is.
    """
    return _races.parse(_installed().library.offcheck_simcuda_take_races())


def _take_overlaps() -> dict[str, bool]:
    """Which kinds of work that can race were tracked since the last call."""
    bits = _installed().library.offcheck_simcuda_take_overlaps()
    return {"side_stream": bool(bits & 1), "non_blocking": bool(bits & 2)}


@contextmanager
def observing() -> Iterator[None]:
    """Inside, what this thread reads and writes is no access, and what it waits for orders nothing.

    Outside, a `.cpu()` or `item()` waits for its stream, and so can hide a race.
    """
    observe = _installed().library.offcheck_simcuda_observe
    observe(True)
    try:
        yield
    finally:
        observe(False)


def _installed() -> _Installation:
    if _installation is None:
        raise SimulatorError("there are no simulated devices yet: call offcheck.simcuda.install() first")
    return _installation
