"""Races between streams as data, and in words."""

import json
import linecache
import os
import sys
import sysconfig
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Literal, NamedTuple

_HOST = -1  # in the place of a device's index

# Enough to get from a library's helper to the code that chose to call it.
_FRAMES_SHOWN = 3


class Frame(NamedTuple):
    """A line of Python that was running."""

    file: str
    line: int
    function: str


class Stream(NamedTuple):
    """`number` is 0 for the default stream. A device's others count from 1, in the order of first use."""

    device: int
    number: int

    def __str__(self) -> str:
        name = f"side stream {self.number}" if self.number else "the default stream"
        return f"{name} of cuda:{self.device}"


@dataclass(frozen=True, kw_only=True)
class Storage:
    """The memory that was raced for, as it was then. It may have been freed since."""

    device: str
    """Such as "cuda:0", or "cpu" for pinned memory."""
    address: int
    """Its `untyped_storage().data_ptr()`."""
    size: int
    start: int
    end: int
    """The race is within the bytes from `start` up to `end`, which count from `address`."""
    copied_from: int | None
    """The address of the storage, on another device or the host, that was last copied into this one."""


@dataclass(frozen=True, kw_only=True)
class Access:
    """One side of a race."""

    operator: str
    """Such as "aten::addmm", "numpy" or "torch.save"."""
    kind: Literal["read", "write", "reuse", "free"]
    """"reuse" writes a new tensor that may get the freed storage. "free" frees registered host memory."""
    stream: Stream | None
    """None for the host."""
    shape: tuple[int, ...]
    """Of the tensor that the operator was given."""
    frames: tuple[Frame, ...]
    """The innermost first. There are none in the threads of backward, or for a write through a NumPy view."""

    @property
    def site(self) -> Frame | None:
        """The innermost frame outside torch, safetensors and Python's own library."""
        return next(iter(_own(self.frames)), None)


class Wait(NamedTuple):
    """`waiter`, or the host if that is None, must wait for `awaited` between the two accesses."""

    waiter: Stream | None
    awaited: Stream


@dataclass(frozen=True, kw_only=True)
class Race:
    """Two accesses to the same bytes, of which one writes, in an order that CUDA does not guarantee."""

    storage: Storage
    first: Access
    """The one that the program asked for first. It is always on a stream."""
    second: Access
    missing: Wait
    freed_at: tuple[Frame, ...]
    """For a "reuse" that `record_stream` would have prevented, where the storage was freed."""
    count: int
    """How often these two lines raced. The other fields are of the first time."""

    def __str__(self) -> str:
        first, second, storage = self.first, self.second, self.storage
        place = "in pinned host memory" if storage.device == "cpu" else f"on {storage.device}"
        part = f"bytes {storage.start} to {storage.end} of {storage.size}"
        times = f", {self.count} times" if self.count > 1 else ""
        lines = [f"Race for a tensor of shape {list(first.shape)} {place} ({part}){times}."]
        lines += [f"  First, {_action(first)}:", *_listing(first.frames)]
        if second.kind == "reuse":
            lines += [f"  Then it is freed{':' if self.freed_at else '.'}", *_listing(self.freed_at)]
        where = ":" if second.frames else ", at a line that is not known."
        lines += [f"  Then, without waiting, {_action(second)}{where}", *_listing(second.frames)]
        return "\n".join([*lines, f"  Fix: {_fix(self)}"])


def parse(text: bytes) -> list[Race]:
    """From the JSON of native/race_log.cpp, which keeps apart all the paths to a line."""
    races: dict[object, Race] = {}
    for (place, one, other, freed_at), count in json.loads(os.fsdecode(text)):
        device, address, size, start, end, source = place
        name = "cpu" if device == _HOST else f"cuda:{device}"
        first, second = _access(*one), _access(*other)
        assert first.stream, "the host's accesses are over when they return"
        race = Race(
            storage=Storage(
                device=name, address=address, size=size, start=start, end=end, copied_from=source or None
            ),
            first=first,
            second=second,
            missing=Wait(second.stream, first.stream),
            freed_at=_frames(freed_at),
            count=0,
        )
        race = races.get(key := _identity(race), race)
        races[key] = replace(race, count=race.count + count)
    return list(races.values())


def report(races: list[Race]) -> str:
    """The text for a person."""
    if not races:
        return "offcheck: no race between streams was found."
    number = "1 race" if len(races) == 1 else f"{len(races)} races"
    heading = (
        f"offcheck: {number} between streams. Simulated devices do all work at once, "
        "but a GPU can do the two accesses in either order, and can then give wrong values."
    )
    return "\n\n".join([heading, *map(str, races)])


def _frames(frames: list[Any]) -> tuple[Frame, ...]:
    ours = _folders(__name__)
    return tuple(frame for frame in map(Frame._make, frames) if not frame.file.startswith(ours))


def _access(operator: str, kind: Any, device: int, number: int, shape: list[int], frames: Any) -> Access:
    stream = None if device == _HOST else Stream(device, number)
    return Access(operator=operator, kind=kind, stream=stream, shape=tuple(shape), frames=_frames(frames))


def _identity(race: Race) -> object:
    def of(access: Access) -> object:
        return access.kind, access.stream is None, access.site or (access.operator, access.frames[:1])

    # After one careless free, every new tensor races until someone waits.
    careless_free = race.second.kind == "reuse" and race.freed_at
    return of(race.first), tuple(_own(race.freed_at)[:1]) if careless_free else of(race.second)


def _folders(*modules: str) -> tuple[str, ...]:
    files = (getattr(sys.modules.get(name), "__file__", None) for name in modules)
    return tuple(os.path.dirname(file) + os.sep for file in files if file)


def _own(frames: tuple[Frame, ...]) -> list[Frame]:
    """The frames in which a reader can do something about a race."""
    others = _folders("torch", "safetensors")
    runners = _folders("_pytest")
    standard = sysconfig.get_path("stdlib") + os.sep
    return [
        frame
        for frame in takewhile(lambda frame: not frame.file.startswith(runners), frames)
        if not frame.file.startswith((*others, "<frozen "))
        and not (frame.file.startswith(standard) and "site-packages" not in frame.file)
    ]


def _listing(frames: tuple[Frame, ...]) -> list[str]:
    lines = []
    for file, line, function in list(dict.fromkeys(_own(frames) or frames))[:_FRAMES_SHOWN]:
        lines.append(f"    {file}:{line} in {function}")
        if code := linecache.getline(file, line).strip():
            lines.append(f"      {code}")
    return lines


def _action(access: Access) -> str:
    operator = access.operator.removeprefix("aten::")
    what = {
        "read": f"reads it in `{operator}`",
        "write": f"writes it in `{operator}`",
        "reuse": f"writes a new tensor in `{operator}`, which can have been given the same memory",
        "free": "frees it, and memory from cudaHostRegister is not held back",
    }
    return f"{access.stream or 'the host'} {what[access.kind]}"


def _fix(race: Race) -> str:
    waiter, awaited = race.missing
    if waiter is None:
        return f"between the two, call `a.synchronize()`, where `a` is {awaited}."
    wait = f"between the two, call `b.wait_stream(a)`, where `a` is {awaited} and `b` is {waiter}."
    return f"{wait} Or call `tensor.record_stream(a)` before it is freed." if race.freed_at else wait
