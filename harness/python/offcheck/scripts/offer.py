"""Writing the scripts of a run, trying each, and offering those that show their finding."""

import json
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from offcheck import simcuda
from offcheck.scripts import libraries
from offcheck.scripts.brief import Brief, Unscriptable
from offcheck.scripts.libraries.base import Library
from offcheck.scripts.run import Ending, in_fork, run
from offcheck.scripts.write import Script, write
from offcheck.wire import Json
from offcheck.worker.declaration import METHODS
from offcheck.worker.loading import BUILT_IN, BUILT_IN_PACKAGE, load_adapter
from offcheck.worker.startup import ENVIRONMENT

Where = Literal["cpu", "real", "simulated"]
# What a new interpreter may take to import torch and the library.
_START_SECONDS = 120
# Enough for a traceback.
_OUTPUT_TAIL = 4000


@dataclass(frozen=True)
class _Job:
    library: str
    seconds: float
    reply: Callable[[Json], None]


def offer_all(request: Json, reply: Callable[[Json], None]) -> None:
    os.environ.update(ENVIRONMENT)
    if request["devices"] == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import torch

    # A user's adapter may patch the library, which must not help a script to show anything.
    library, changed = in_fork(partial(_built_in_part, request["backend"]))
    gpus = in_fork(torch.cuda.device_count)
    briefs = {number: Brief.parse(fields) for number, fields in enumerate(request["findings"]) if fields}
    left = {n: brief for n, brief in briefs.items() if library and not any(map(brief.has, changed))}
    job = _Job(library, request["seconds"], reply)

    def attempt(where: Where, chosen: Callable[[Brief], bool]) -> None:
        if batch := {number: brief for number, brief in left.items() if chosen(brief)}:
            for number in in_fork(partial(_try_batch, job, batch, where)):
                del left[number]

    attempt("cpu", lambda brief: _accelerators(brief) == 0 and brief.reuse == "never")
    attempt("real", lambda brief: 0 < _accelerators(brief) <= gpus)
    if request["devices"] == "sim":
        # What a real GPU does not show is not offered, unless it is a matter of the allocator's luck.
        attempt("simulated", lambda brief: not 0 < _accelerators(brief) <= gpus or brief.reuse != "never")
    reply({"done": {}})


def _built_in_part(backend: str) -> tuple[str | None, list[str]]:
    """The built-in adapter behind a backend, and the operations that a subclass adds or overrides."""
    if not backend.endswith(".py"):
        return backend.partition("==")[0].strip().lower().replace("_", "-"), []
    adapter = type(load_adapter(backend))
    base = next((cls for cls in adapter.__mro__ if cls.__module__.startswith(BUILT_IN_PACKAGE)), None)
    if base is None:
        return None, []
    name = next(name for name in BUILT_IN if name == base.name)
    methods = {**METHODS, "forward": "before_forward"}
    return name, [
        op for op, method in methods.items() if getattr(adapter, method) is not getattr(base, method)
    ]


def _accelerators(brief: Brief) -> int:
    text = json.dumps([brief.device, *(step.action for step in brief.steps)])
    return max((int(index) + 1 for index in re.findall(r'"cuda:(\d)"', text)), default=0)


def _try_batch(job: _Job, batch: dict[int, Brief], where: Where) -> list[int]:
    """Imports the library once for findings that need the same devices. Returns those that showed."""
    if where == "simulated":
        simcuda.install(2)
    elif where == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    library = libraries.load(job.library)
    return [number for number, brief in batch.items() if _try_finding(job, number, brief, library, where)]


def _try_finding(job: _Job, number: int, brief: Brief, library: Library, where: Where) -> bool:
    """Tries a script for one broken clause after another, until one shows."""
    for breach in brief.breaches:
        try:
            script = write(brief, breach, library, job.seconds)
        except Unscriptable:
            continue
        text = _header(script, brief, library, where) + script.code
        status, output = _run(text, brief, where, job.seconds)
        shows = status == 1 and script.sign in output
        attempt = {"finding": number, "script": text, "status": status, "output": output[-_OUTPUT_TAIL:]}
        job.reply({"tried": {**attempt, "shows": shows}})
        if shows:
            return True
    return False


def _run(text: str, brief: Brief, where: Where, seconds: float) -> Ending:
    def prepare() -> None:
        if where == "simulated":
            simcuda.set_address_reuse("immediate" if brief.reuse == "immediate" else "never")

    # Twice a step's time, so that a script can see a hang itself.
    return (
        run(text, 2 * seconds + _START_SECONDS, None) if where == "real" else run(text, 2 * seconds, prepare)
    )


def _header(script: Script, brief: Brief, library: Library, where: Where) -> str:
    torch_version = sys.modules["torch"].__version__
    lines = [
        f"{library.name} {library.version} breaks {script.breach.clause}:",
        script.breach.promise.replace('"""', '" " "'),
        "",
        "Exits with 1 if the bug shows, 0 if it does not, and 2 if anything else fails.",
    ]
    gpus = "two GPUs" if _accelerators(brief) > 1 else "a GPU"
    reuse = " --reuse immediate" if brief.reuse == "immediate" else ""
    if where == "cpu":
        lines.append(f"Seen with torch {torch_version}. It needs no GPU.")
    else:
        lines.append(f"Seen with torch {torch_version}, on {where} CUDA devices.")
        lines.append(f"It uses {gpus}. To simulate that, run: python -m offcheck.simcuda{reuse} THIS_FILE")
    if reuse:
        lines.append("It may show only when a freed address is used again, which that option makes certain.")
    return '"""' + "\n".join(lines) + '\n"""\n\n'
