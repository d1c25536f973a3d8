"""Forking a worker from a process that has imported what several of them share."""

import ctypes
import os
import sys
import tempfile
from contextlib import suppress

from offcheck.wire import Wire
from offcheck.worker import startup


def fork(
    wire: Wire, devices: str, adapter: str, loads: bool, streams: list[str], environment: list[list[str]]
) -> Wire:
    """Returns in both processes, with the wire of each. No fork is reaped, so that its id stays taken."""
    if loads:
        startup.load(adapter, devices)
    else:
        startup.set_up_devices(devices)
    opened = list(map(os.open, streams, (os.O_RDONLY, os.O_WRONLY, os.O_WRONLY)))
    child = os.fork()
    for number, stream in enumerate(opened):
        if not child:
            os.dup2(stream, number)
        os.close(stream)
    if child:
        return wire
    # The engine ends a worker by its group, so it hears of none before that exists.
    os.setpgid(0, 0)
    wire.send({"forked": {"id": os.getpid(), "parent": os.getppid()}})
    wire.close()
    _take_on({each[0]: each[1] for each in environment})
    return Wire()


def _take_on(environment: dict[str, str]) -> None:
    """Also for whatever has read these variables already."""
    os.environ.update(environment)
    sys.dont_write_bytecode |= "PYTHONDONTWRITEBYTECODE" in environment
    tempfile.tempdir = None
    # Without the injector, the engine says so when a case needs it.
    with suppress(AttributeError):
        ctypes.CDLL(None).offcheck_attach()
