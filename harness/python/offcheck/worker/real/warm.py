"""A process that has paid for what generated models import, and serves them from forks of itself.

The worker's own start-up would be the plainer place, but every run would then wait for these imports.
"""

import gc
import os
import signal
import warnings
from contextlib import suppress
from typing import NoReturn

import torch

from offcheck.models.generated.compiling import compile_whole
from offcheck.models.generated.kinds import design_of
from offcheck.models.generated.layers import WIDTH
from offcheck.models.repertoire import GeneratedRepertoire
from offcheck.ways import Kind
from offcheck.wire import Json, printable

# Like the statuses of `serve`, one that a library is unlikely to exit with.
_HAND_OVER = 77
_parent: int | None = None


def try_kinds(repertoire: GeneratedRepertoire) -> list[Json]:
    """Describes each kind, with why it cannot be had if it cannot."""
    kinds = repertoire.kinds

    def missing(kind: Kind) -> str | None:
        if kind.cpu_only and all(way.needs_accelerator for way in repertoire.ways.values()):
            return "it runs only on the CPU here, and the library offloads only from an accelerator"
        having: dict[str, Json] = {"layer": {"after": [kind.name]}, "host": {"host": kind.name}}
        try:
            design_of(having.get(kind.role, {}), kinds).build()
        except Exception as error:
            return printable(f"{type(error).__name__}: {error}")
        return None

    described = [
        {"name": it.name, "role": it.role, "cpu_only": it.cpu_only, "missing": missing(it)}
        for it in kinds.values()
    ]
    # Whatever fails here fails again in a twin, where it is reported.
    with suppress(Exception):
        compile_whole(design_of({}, kinds).build())(torch.ones(1, WIDTH))
    # Some libraries change the filters as they are imported.
    warnings.simplefilter("ignore")
    gc.collect()
    gc.freeze()
    return described


def serve_from_forks() -> None:
    """Returns only in a fork, and again in a new one whenever that hands over. Any other end is passed on."""
    global _parent
    _parent = os.getpid()
    while child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status < 0:
            with suppress(OSError):
                signal.signal(-status, signal.SIG_DFL)
            os.kill(_parent, -status)
        if status != _HAND_OVER:
            os._exit(status)


def is_fork() -> bool:
    return _parent == os.getppid()


def hand_over() -> NoReturn:
    """The next fork answers, as it would the request that made the parent warm."""
    os._exit(_HAND_OVER)
