"""Keeping a program, and whatever it starts, from changing any file outside some folders."""

import ctypes
import os
import signal
import struct
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

_REFUSED = "OFFCHECK_REFUSED"
"""The file in which `diskfault.c` notes a path that was refused, before it ends the process."""
_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/proc/self")
_SHARED_MEMORY = "/dev/shm/"
"""multiprocessing keeps its locks there. `diskfault.c` guards the files, unless our own are among them."""

# Landlock, as in the kernel's uapi/linux/landlock.h.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _NO_NEW_PRIVS = 444, 445, 446, 38
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
_REMOVE_MAKE_AND_MOVE = sum(1 << bit for bit in range(4, 14))
_FIRST_WITH_TRUNCATE = 3
_OF_ATTRIBUTES = {"os.chmod", "os.chown", "os.utime", "os.setxattr", "os.removexattr"}
"""Landlock lets these through."""

_libc = ctypes.CDLL(None, use_errno=True)

UNAVAILABLE = "a program is kept from your files by Landlock, which needs Linux 6.2 and is not available here"


def is_available() -> bool:
    return bool(_libc.syscall(_CREATE_RULESET, None, 0, 1) >= _FIRST_WITH_TRUNCATE)


def confine(folders: Collection[str], log: str) -> None:
    """For good. The `log` must be in one of the folders."""
    _pass_on_the_shim()
    shared = [_SHARED_MEMORY] * (not log.startswith(_SHARED_MEMORY))
    on_files = _WRITE_FILE | _TRUNCATE
    every = on_files | _REMOVE_MAKE_AND_MOVE
    rules = _call(_libc.syscall(_CREATE_RULESET, struct.pack("Q", every), 8, 0))
    for path in filter(os.path.exists, (*folders, *_DEVICES, *shared)):
        opened, rights = os.open(path, os.O_PATH), every if os.path.isdir(path) else on_files
        _call(_libc.syscall(_ADD_RULE, rules, 1, struct.pack("=Qi", rights, opened), 0))
        os.close(opened)
    _call(_libc.prctl(_NO_NEW_PRIVS, 1, 0, 0, 0))
    _call(_libc.syscall(_RESTRICT_SELF, rules, 0))
    os.close(rules)
    os.environ[_REFUSED] = log
    allowed = [Path(each).resolve() for each in folders]

    def audit(event: str, arguments: Any) -> None:
        if event in _OF_ATTRIBUTES:
            given = arguments[0]
            path = Path(f"/proc/self/fd/{given}" if isinstance(given, int) else os.fsdecode(given)).resolve()
            if not any(map(path.is_relative_to, allowed)):
                Path(log).write_text(f"{path}\n")
                signal.raise_signal(signal.SIGKILL)

    sys.addaudithook(audit)


def refused(log: str) -> str | None:
    """The first path that a confined process tried to change."""
    return (
        os.path.normpath(Path(log).read_text(errors="replace").splitlines()[0])
        if os.path.exists(log)
        else None
    )


def _pass_on_the_shim() -> None:
    """It is named as a descriptor of the engine's, which no confined process may look at."""
    ours, *others = os.environ["LD_PRELOAD"].split(":")
    os.environ["LD_PRELOAD"] = ":".join([f"/proc/{os.getpid()}/fd/{os.open(ours, os.O_RDONLY)}", *others])
    del os.environ["OFFCHECK_DISK_FAULTS"]


def _call(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
