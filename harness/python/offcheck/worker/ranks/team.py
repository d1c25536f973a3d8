"""Starting the ranks, relaying to them, and ending them so that nothing is left."""

import ctypes
import os
import shutil
import signal
import tempfile
from contextlib import suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

from offcheck.wire import Json
from offcheck.worker import lines
from offcheck.worker.backend import Backend
from offcheck.worker.exits import describe, exit_after
from offcheck.worker.ranks import rank, sharing
from offcheck.worker.ranks.request import Request

_SET_CHILD_SUBREAPER = 36


class Team:
    """The ranks serve one case after another, until something goes wrong or the worker has other work."""

    def __init__(self, backend: Backend, answer: rank.Answerer) -> None:
        self._backend, self._answer = backend, answer
        self._pids: list[int] = []
        self._pipes: list[Connection] = []
        self._is_in_step = True
        self._made: set[Path] = set()
        """The segments of shared memory that the case under way has had."""

    def relay(
        self, requests: list[Json], late: int | None, looks_first: bool, sliced: bool, seconds: float
    ) -> Json:
        """Returns the whole reply."""
        is_first = any("begin" in it or "place" in it.get("real", ()) for it in requests)
        if len(requests) != len(self._pids) or (is_first and not self._is_in_step):
            self.stop()
            self._start(len(requests))
        if is_first:
            self._made.clear()
        following, request = self._backend.following(), Request(self._pipes)
        for number, (pipe, each) in enumerate(zip(self._pipes, requests, strict=True)):
            # One that has died is noticed by its silence.
            with suppress(ConnectionError):
                pipe.send(rank.Order(each, following, number == late, late is not None, looks_first, sliced))
        halt, halted = request.finish(seconds), None
        answers = [it.done for it in request.ranks if it.done]
        segments = [segment for done in answers for segment in done.segments]
        self._made.update(Path(it.path) for it in segments if Path(it.path).parent == sharing.SEGMENTS)
        self._is_in_step &= request.is_in_step
        shared = self._left(segments) if any("end" in it for it in requests) else 0
        for done in answers:
            lines.take_in(done.ran)
        if halt:
            status = self.stop()[halt.rank]
            how = halt.how or f"rank {halt.rank}, {describe(status)}"
            halted = {"died": not halt.how, "how": how}
        if broken := [done.reply for done in answers if "error" in done.reply]:
            self.stop()
            return broken[0]
        replies = [it.done and it.done.reply for it in request.ranks]
        return {"ranks": {"replies": replies, "early": request.early, "halted": halted, "shared": shared}}

    def _left(self, mapped: list[sharing.Mapping]) -> int:
        sizes = {Path(it.path): it.end - it.start for it in mapped}
        for path in self._made:
            with suppress(FileNotFoundError):
                sizes[path] = path.stat().st_size
        return sum(sizes.values())

    def _start(self, count: int) -> None:
        if not count:
            return
        self._meeting, self._is_in_step = tempfile.mkdtemp(), True
        self._older = _children(), set(sharing.SEGMENTS.glob("*"))
        # torch starts a daemon that manages its shared memory. This makes that ours to end.
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        for number in range(count):
            ours, theirs = Pipe()
            self._pipes.append(ours)
            if not (pid := os.fork()):
                for pipe in self._pipes:
                    pipe.close()
                work = partial(rank.serve, self._backend, self._answer, theirs, number, count, self._meeting)
                exit_after(work, hung_up=0)
            theirs.close()
            self._pids.append(pid)

    def stop(self) -> list[int]:
        """Returns how each rank has ended."""
        pids, self._pids = self._pids, []
        if not pids:
            return []
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
        statuses = [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]
        children, segments = self._older
        while orphans := _children() - children:
            for pid in orphans:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        of_torch = {path for pid in pids for path in sharing.SEGMENTS.glob(f"torch_{pid}_*")}
        for path in (of_torch | self._made) - segments:
            path.unlink(missing_ok=True)
        while self._pipes:
            self._pipes.pop().close()
        shutil.rmtree(self._meeting, ignore_errors=True)
        return statuses


def _children() -> set[int]:
    return set(map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()))
