"""Forking a worker from a process that has imported what several of them share. The engine's `parent.rs` asks."""

import ctypes
import os
import sys
import tempfile

from offcheck.wire import Wire
from offcheck.worker import startup


def fork(
    wire: Wire, devices: str, adapter: str, loads: bool, streams: list[str], environment: list[list[str]]
) -> Wire:
    """Returns in both processes, with the wire of each. The parent never reaps a fork, so its id stays taken."""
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
        os.setpgid(child, child)
        wire.send({"forked": child})
        return wire
    wire.close()
    _take_on({name: value for name, value in environment})
    return Wire()


def _take_on(environment: dict[str, str]) -> None:
    """Also for whatever has read these variables already."""
    os.environ.update(environment)
    sys.dont_write_bytecode |= "PYTHONDONTWRITEBYTECODE" in environment
    tempfile.tempdir = None
    ctypes.CDLL(None).offcheck_attach()
