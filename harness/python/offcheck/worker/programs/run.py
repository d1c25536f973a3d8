"""One run of a program, in a confined fork that waits before each step until that is asked for."""

import gc
import io
import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import torch

from offcheck.wire import Broken, Json, printable
from offcheck.worker import folders, lines
from offcheck.worker.programs import confinement

_SHOWN_LINES = 4


class Stopped(Exception):
    """Why a program gets no verdict."""


class Run:
    """`work` runs in the fork, and answers through its connection. Only `writable` folders can be changed."""

    def __init__(self, work: Callable[[Connection], None], scratch: Path, writable: list[str]) -> None:
        self._printed, self._refused = scratch / "printed", str(scratch / "refused")
        self._connection, theirs = Pipe()
        self._child: int | None = os.fork()
        if not self._child:
            self._connection.close()
            self._be_the_fork(work, theirs, [str(scratch), *writable])
        theirs.close()

    def ask(self, seconds: float | None = None) -> Json:
        """Lets it go on to its next answer. One that has ended answers with how it `died`."""
        try:
            self._connection.send(None)
            if not self._connection.poll(seconds):
                raise Stopped(
                    f"it does not end within {seconds:g} s even without offloading: see --step-timeout"
                )
            answer, ran = self._connection.recv()
            lines.take_in(ran)
        except (EOFError, ConnectionError):
            answer = {"died": self.stop()}
        if path := confinement.refused(self._refused):
            advice = "It runs many times, so it may write only to {out}: give it that, after `--`"
            raise Stopped(f"it writes to {path}, which was refused. {advice}")
        if "broken" in answer:
            raise Broken(answer["broken"])
        return dict(answer)

    def stop(self) -> str:
        """Says how it ended."""
        child, self._child = self._child, None
        if not child:
            return "it has ended"
        os.kill(child, signal.SIGKILL)
        self._connection.close()
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return f"exit status {status}" if status >= 0 else signal.Signals(-status).name

    def last_words(self) -> str:
        said = self._printed.read_text(errors="replace").strip().splitlines()[-_SHOWN_LINES:]
        return "".join(f"\n{printable(line)}" for line in ["Its output ends:", *said]) if said else ""

    def _be_the_fork(
        self, work: Callable[[Connection], None], connection: Connection, writable: list[str]
    ) -> NoReturn:
        try:
            printed = os.open(self._printed, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            for stream in (1, 2):
                os.dup2(printed, stream)
            sys.stdout, sys.stderr = (
                io.TextIOWrapper(io.FileIO(it, "w", False), write_through=True) for it in (1, 2)
            )
            os.chdir(folders.USERS)
            confinement.confine(writable, self._refused)
            _as_in_a_new_process()
            connection.recv()
            work(connection)
        except BaseException as error:
            with suppress(OSError):
                answer(
                    connection,
                    {"broken": str(error) if isinstance(error, Broken) else traceback.format_exc()},
                )
        finally:
            os._exit(0)


def answer(connection: Connection, message: Json) -> None:
    """In the fork. Returns once more is wanted."""
    connection.send((message, lines.hand_up()))
    try:
        connection.recv()
    except EOFError:
        os._exit(0)


def _as_in_a_new_process() -> None:
    """Undoes what the worker has set for itself."""
    gc.enable()
    torch.set_grad_enabled(True)
    logging.disable(logging.NOTSET)
    warnings.resetwarnings()
