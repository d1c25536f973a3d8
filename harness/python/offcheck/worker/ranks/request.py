"""One request on its way through all the ranks: who waits for whom, and when the late one may go on."""

import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

from offcheck.wire import Json
from offcheck.worker.ranks.collectives import Call
from offcheck.worker.ranks.rank import Done, Early, Held

# The others may wait for the late rank in some way that is no call of torch.distributed.
_LONGEST_HOLD = 5.0


class Halt(NamedTuple):
    rank: int
    how: str | None
    """None if it has died."""


@dataclass
class Progress:
    pipe: Connection
    calls: list[Call] = field(default_factory=list)
    """Those that every rank must make."""
    is_aside: bool = False
    """Whether its last call involves only some ranks."""
    held_since: float | None = None
    done: Done | None = None


class Request:
    def __init__(self, pipes: list[Connection]) -> None:
        self.ranks = [Progress(pipe) for pipe in pipes]
        self.early: list[Json] | None = None

    def finish(self, seconds: float) -> Halt | None:
        """Returns once all have answered, or one never will."""
        end = time.monotonic() + seconds
        while busy := [it for it in self.ranks if not it.done]:
            held = self._release()
            if halt := self._deadlock():
                return halt
            if (left := end - time.monotonic()) <= 0:
                slowest = self.ranks.index(min(busy, key=lambda it: (bool(it.held_since), len(it.calls))))
                return Halt(slowest, f"rank {slowest} gives no reply within {seconds:g} s")
            ready = wait([it.pipe for it in busy], min(left, _LONGEST_HOLD) if held else left)
            for rank in (it for it in busy if it.pipe in ready):
                try:
                    self._note(rank, rank.pipe.recv())
                except (EOFError, ConnectionError):
                    return Halt(self.ranks.index(rank), None)
        return None

    def _note(self, rank: Progress, message: list[Call] | Held | Early | Done) -> None:
        match message:
            case list():
                rank.calls += [call for call in message if call.of_all]
                rank.is_aside = any(not call.of_all for call in message[-1:])
            case Held():
                rank.held_since = time.monotonic()
            case Early():
                self.early = message.models
            case Done():
                self._note(rank, message.calls)
                rank.done = message

    def _release(self) -> bool:
        """Lets the late rank go on if no other can. Returns whether it is still held."""
        for late in self.ranks:
            if late.held_since is not None:
                others = [it for it in self.ranks if it is not late]
                awaited = all(it.done or it.is_aside or len(it.calls) > len(late.calls) for it in others)
                if not awaited and time.monotonic() < late.held_since + _LONGEST_HOLD:
                    return True
                late.held_since = None
                late.pipe.send(None)
        return False

    def _deadlock(self) -> Halt | None:
        """Only once every rank has come as far as it can, so that timing has no say in what is reported."""
        for at in range(max(len(it.calls) for it in self.ranks)):
            made = {number: it.calls[at] for number, it in enumerate(self.ranks) if len(it.calls) > at}
            absent = [number for number in range(len(self.ranks)) if number not in made]
            stuck = [number for number, call in made.items() if call.blocks and not self.ranks[number].done]
            if not all(self.ranks[number].done for number in absent):
                break
            if absent and stuck and all(self.ranks[it].done or it in stuck for it in made):
                waits = f"rank {stuck[0]} waits in {made[stuck[0]].name}"
                return Halt(stuck[0], f"{waits}, which rank {absent[0]} has ended the step without calling")
            if len({call.name for call in made.values()}) > 1 and len(stuck) == len(self.ranks):
                other = next(number for number in made if made[number].name != made[0].name)
                return Halt(other, f"rank {other} waits in {made[other].name}, and rank 0 in {made[0].name}")
        return None

    @property
    def is_in_step(self) -> bool:
        """Whether the ranks have made the same calls, so that their next ones will meet."""
        return all(it.done and it.calls == self.ranks[0].calls for it in self.ranks)
