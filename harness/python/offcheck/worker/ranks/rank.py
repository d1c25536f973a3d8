"""One of the processes of a case."""

import os
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import NamedTuple, NoReturn

import torch.distributed as dist

from offcheck.networks.values import make_slices
from offcheck.wire import Json
from offcheck.worker import folders, lines
from offcheck.worker.backend import Backend, Following
from offcheck.worker.ranks import collectives, sharing

Answerer = Callable[[Backend, str, Json], Json]


class Order(NamedTuple):
    request: Json
    following: Following
    is_late: bool
    has_late: bool
    """Whether any rank is late, so that the relay must know of each call at once."""
    looks_first: bool
    sliced: bool


class Done(NamedTuple):
    reply: Json
    calls: list[collectives.Call]
    """Those that it has not told of yet."""
    ran: list[lines.Ran]
    segments: list[sharing.Mapping]
    """The shared memory that it has mapped since its case began, as far as it has had to look."""


class Held:
    """The late rank says this, and waits for any word."""


class Early(NamedTuple):
    """What the late rank has seen before it takes its request."""

    models: list[Json]


def serve(
    backend: Backend, answer: Answerer, relay: Connection, number: int, count: int, meeting: str
) -> NoReturn:
    """`meeting` is an empty folder, which all the ranks know."""
    # Otherwise each of many small messages stops its sender, to run whoever has waited for it.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ.update(RANK=str(number), LOCAL_RANK="0", WORLD_SIZE=str(count), GLOO_SOCKET_IFNAME="lo")
    # It is the relay that keeps the time.
    dist.init_process_group("gloo", f"file://{meeting}/store", timedelta(days=1), count, number)
    folders.share(os.path.basename(meeting))
    rank = _Rank(backend, answer, relay)
    collectives.follow(rank)
    while True:
        relay.send(rank.take(relay.recv()))


class _Rank:
    def __init__(self, backend: Backend, answer: Answerer, relay: Connection) -> None:
        self._backend, self._answer, self._relay = backend, answer, relay
        self._is_late = self._has_late = False
        self._locator = backend.locator = sharing.Locator()
        self._untold: list[collectives.Call] = []
        self._resident, self._older = sharing.resident_bytes(), sharing.mappings()

    def entering(self, call: collectives.Call) -> None:
        self._untold.append(call)
        if self._has_late:
            self.waiting()

    def waiting(self) -> None:
        """Waking the relay for every call would take longer than the calls."""
        calls, self._untold = self._untold, []
        if calls:
            self._relay.send(calls)

    def left(self) -> None:
        if self._is_late:
            self._hold()

    def _hold(self) -> None:
        self._relay.send(Held())
        self._relay.recv()

    def take(self, order: Order) -> Done:
        backend, ((name, fields),) = self._backend, order.request.items()
        backend.follow(order.following)
        self._is_late, self._has_late, self._locator.mapped = False, order.has_late, []
        if order.is_late:
            self._hold()
        if order.is_late and order.looks_first:
            self._relay.send(Early(backend.snapshots(values=True)))
        self._is_late, self._locator.mapped = order.is_late, []
        reply = self._answer(backend, name, fields)
        if order.sliced:
            make_slices(backend.root(fields["model"]))
        calls, self._untold = self._untold, []
        return Done(reply, calls, lines.hand_up(), self._new_segments(name))

    def _new_segments(self, request: str) -> list[sharing.Mapping]:
        mapped, older = self._locator.mapped, self._older
        if request in ("begin", "end") and (resident := sharing.resident_bytes()) != self._resident:
            self._resident, self._older = resident, (mapped := sharing.mappings())
        return [it for it in mapped if it.is_segment and it not in older and request != "begin"]
