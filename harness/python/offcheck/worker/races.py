"""Tracking the order of an action's work, for `no-race`. All else that the worker does is only observed."""

import linecache
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from pathlib import Path

from torch import Tensor, nn

from offcheck import simcuda
from offcheck.adapter import Adapter
from offcheck.networks.trace import TRACE
from offcheck.wire import Json, printable
from offcheck.worker.loading import name_in_library

_OURS = Path(simcuda.__file__).parents[1]
# Enough to get from a helper that copies to the hook that chose to call it.
_MOST_LINES = 6

_Memory = tuple[int, int]
"""The address and size of a storage."""


class Tracker:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._roots: Callable[[], Mapping[int, nn.Module]] = dict
        self._observing: ExitStack | None = None
        self._used: dict[_Memory, tuple[int, str]] = {}
        """What the layers have used in this case: the `id` of the module, and the path from there."""
        self._races: list[Json] = []

    def begin(self, roots: Callable[[], Mapping[int, nn.Module]]) -> None:
        """`roots` gives the models of the case, by their numbers."""
        self._roots = roots
        if self._observing is None:
            simcuda.track_races()
            self._observing = ExitStack()
            self._observing.enter_context(simcuda.observing())
        simcuda.reset_races()
        self._used, self._races = {}, []

    @contextmanager
    def tracking(self) -> Iterator[None]:
        """Around the part of an action that is the library's."""
        observing = self._observing or ExitStack()
        observing.close()
        TRACE.watcher = self._note
        try:
            yield
        finally:
            TRACE.watcher = None
            observing.enter_context(simcuda.observing())

    def order(self) -> Json | None:
        """What was tracked in an action, if anything could have raced."""
        self._collect()
        races, self._races = self._races, []
        overlaps = simcuda._take_overlaps()
        return {**overlaps, "races": races} if races or any(overlaps.values()) else None

    def _note(self, module: nn.Module, name: str, tensor: Tensor) -> None:
        """A loaded weight is usually freed by the end of the forward, so it is named while it is in use."""
        memory, user = _memory_of(tensor), (id(module), name)
        if self._used.get(memory, user) != user:
            # The address has a new owner, and the races so far are the old one's.
            self._collect()
        self._used[memory] = user

    def _collect(self) -> None:
        self._races += map(self._describe, simcuda.take_races())

    def _describe(self, race: simcuda.Race) -> Json:
        waiter, awaited = race.missing
        first, second = self._access(race.first), self._access(race.second)
        return {
            "tensor": self._name(race),
            "device": race.storage.device,
            "shape": race.first.shape,
            "accesses": {"first": first, "second": second, "freed_at": self._lines(race.freed_at)},
            "missing": {
                "waiter": _stream(waiter),
                "awaited": _stream(awaited),
                "or_record_stream": bool(race.freed_at),
            },
        }

    def _name(self, race: simcuda.Race) -> tuple[int, str] | None:
        modules: dict[int, tuple[int, str]] = {}
        users: dict[_Memory, tuple[int, str]] = {}
        for number, root in self._roots().items():
            for path, module in root.named_modules():
                modules[id(module)] = number, f"{path}." if path else ""
                for slots in (module._buffers, module._parameters):
                    # A library's own kind of dict may load what is read from it.
                    for name, tensor in dict.items(slots) if isinstance(slots, dict) else ():
                        if tensor is not None:
                            users[_memory_of(tensor)] = id(module), name
        users.update(self._used)
        for address in filter(None, (race.storage.address, race.storage.copied_from)):
            holder, name = users.get((address, race.storage.size), (0, ""))
            if holder in modules:
                number, prefix = modules[holder]
                return number, prefix + name
        return None

    def _access(self, access: simcuda.Access) -> Json:
        return {
            "kind": access.kind,
            "operator": access.operator.removeprefix("aten::"),
            "stream": _stream(access.stream),
            "lines": self._lines(access.frames),
        }

    def _lines(self, frames: Sequence[simcuda.Frame]) -> list[Json]:
        """The library's frames, as far out as the layer or the action that led to them."""
        inner = takewhile(lambda frame: not Path(frame.file).is_relative_to(_OURS), frames)
        lines = [
            {"file": name, "function": function, "line": line, "text": printable(text.strip())}
            for file, line, function in inner
            if (name := name_in_library(self._adapter, file)) and (text := linecache.getline(file, line))
        ]
        return lines[:_MOST_LINES]


def _memory_of(tensor: Tensor) -> _Memory:
    """A subclass may have no storage of its own."""
    try:
        storage = tensor.untyped_storage()
        return storage.data_ptr(), storage.nbytes()
    except RuntimeError:
        return 0, 0


def _stream(stream: simcuda.Stream | None) -> Json | None:
    return stream and {"device": f"cuda:{stream.device}", "number": stream.number}
