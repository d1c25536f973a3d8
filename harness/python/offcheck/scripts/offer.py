"""Writing the scripts of a run, trying each, and offering those that show their finding."""

import gc
import json
import linecache
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import chdir, suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from itertools import product
from typing import Literal

import torch

from offcheck import simcuda
from offcheck.adapter import Adapter
from offcheck.models import checkpoints
from offcheck.scripts.brief import Breach, Brief, Unscriptable
from offcheck.scripts.real import RealScript
from offcheck.scripts.run import Ending, in_fork, run
from offcheck.scripts.write import Script
from offcheck.wire import Json
from offcheck.worker import folders
from offcheck.worker.loading import BUILT_IN, load_adapter, packages_of
from offcheck.worker.machine import MANY_DEVICES
from offcheck.worker.real.preload import preload

Where = Literal["cpu", "real", "simulated"]
# What a new interpreter may take to import torch and the library.
_START_SECONDS = 120
# What recording may add to the time of the steps.
_RECORDING_SECONDS = 10
# Enough for a traceback.
_OUTPUT_TAIL = 4000
_RACES_ALIKE = "This is the race of the finding."


@dataclass(frozen=True)
class _Job:
    backend: str
    seconds: float
    reply: Callable[[Json], None]
    simulated: int = 2
    """How many devices to simulate, if any."""

    def write(self, write: Callable[[], str], what: str, crash: str) -> str | None:
        """Writes a script in a fork, or says why there is none. That is `crash` if the fork dies."""

        def attempt() -> tuple[str | None, str]:
            try:
                return write(), ""
            except Exception as error:
                return None, str(error) if isinstance(error, Unscriptable) else traceback.format_exc()

        text, why_not = None, crash
        with suppress(ChildProcessError):
            text, why_not = in_fork(attempt)
        if text is None:
            self.reply({"skipped": f"No {what}: {why_not}"})
        return text

    def report(self, number: int, text: str, ending: Ending, wanted: Ending) -> bool:
        """Whether a script has shown its finding: by that status, and that text in its output."""
        shows = ending.status == wanted.status and wanted.output in ending.output
        attempt = {"finding": number, "script": text, "status": ending.status, "shows": shows}
        self.reply({"tried": {**attempt, "output": ending.output[-_OUTPUT_TAIL:]}})
        return shows


def offer_all(request: Json, reply: Callable[[Json], None]) -> None:
    gpus = in_fork(torch.cuda.device_count)
    findings = {number: fields for number, fields in enumerate(request["findings"]) if fields}
    left = {number: Brief.parse(fields) for number, fields in findings.items() if "real" not in fields}
    job = _Job(request["adapter"], request["seconds"], reply)
    if real := {number: fields for number, fields in findings.items() if "real" in fields}:
        devices: dict[str, Where] = {"cpu": "cpu", "cuda": "real", "sim": "simulated"}
        in_fork(partial(_try_real_models, job, real, devices[request["devices"]]))

    def attempt(where: Where, chosen: Callable[[Brief], bool], simulated: int = 2) -> None:
        if batch := {number: brief for number, brief in left.items() if chosen(brief)}:
            for number in in_fork(partial(_try_trees, replace(job, simulated=simulated), batch, where)):
                del left[number]

    attempt("cpu", lambda brief: _accelerators(brief) == 0 and brief.reuse == "never")
    attempt("real", lambda brief: 0 < _accelerators(brief) <= gpus and not brief.races)
    if request["devices"] == "sim":

        def simulable(brief: Brief) -> bool:
            """What a real GPU does not show is not offered, unless it is a matter of luck there."""
            return not 0 < _accelerators(brief) <= gpus or brief.reuse != "never" or brief.races

        attempt("simulated", lambda brief: simulable(brief) and _accelerators(brief) <= 2)
        attempt("simulated", lambda brief: simulable(brief) and _may_need_many(brief), MANY_DEVICES)
    reply({"done": {}})


def _gpus_in(value: object) -> set[int]:
    return {int(index) for index in re.findall(r'"cuda:(\d)"', json.dumps(value))}


def _accelerators(brief: Brief) -> int:
    return max(_gpus_in([brief.device, *(step.action for step in brief.steps)]), default=-1) + 1


def _may_need_many(brief: Brief) -> bool:
    """A plan without budgets uses whatever devices the worker had."""
    return _accelerators(brief) > 2 or any(step.action.get("budgets") == {} for step in brief.steps)


def _set_up(job: _Job, where: Where) -> None:
    """Imports the library once for findings that need the same devices."""
    if where == "simulated":
        simcuda.install(job.simulated)
    elif where == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # A fork cannot use a real GPU once its parent has, which importing a library may do.
    if where != "real":
        _import_library(job.backend)
    gc.freeze()
    gc.enable()


def _try_trees(job: _Job, batch: dict[int, Brief], where: Where) -> list[int]:
    """Returns those that showed."""
    _set_up(job, where)
    folders.leave_users()
    return [number for number, brief in batch.items() if _try_tree(job, number, brief, where)]


def _try_real_models(job: _Job, findings: dict[int, Json], where: Where) -> None:
    """A script that uses no device runs alike whether or not there are simulated ones."""
    _set_up(job, where)
    if where != "real" and any(".py" not in each["real"]["model"]["source"] for each in findings.values()):
        preload()
    for number, finding in findings.items():
        checkpoints.guard(finding["real"]["model"]["source"])
        write = partial(_write_real, job, finding, where)
        crash = "the model crashed while it was built"
        if text := job.write(write, f"script for {finding['site']['key']}", crash):
            ending = run(text, 2 * job.seconds + _START_SECONDS, None if where == "real" else tuple)
            job.report(number, text, ending, Ending(1, "BUG: "))


def _write_real(job: _Job, finding: Json, where: Where) -> str:
    adapter, breach, site = load_adapter(job.backend), finding["breach"], finding["site"]
    gpus = len(_gpus_in(finding["real"]["layout"]))
    about = [f"In {site['architecture']}: {site['key']}"]
    about += ["The fault may be the edit's, and not the library's."] * ("surgery" in finding["real"]["steps"])
    about += [f"This is not promised, as {why}" for why in [finding["unpromised"]] if why]
    header = _header(adapter, [breach["clause"], breach["promise"], *about], where if gpus else "cpu", gpus)
    with torch.no_grad():
        return header + RealScript(finding, adapter).text()


def _import_library(backend: str) -> None:
    """A user's adapter may patch the library, which must not help a script. So it loads only in forks."""

    def modules() -> list[str]:
        adapter = load_adapter(backend)
        return [name for name in sys.modules if name.partition(".")[0] in packages_of(adapter)]

    if backend in BUILT_IN:
        load_adapter(backend)
        return
    for name in in_fork(modules):
        with suppress(Exception):
            import_module(name)


def _try_tree(job: _Job, number: int, brief: Brief, where: Where) -> bool:
    """Tries the scripts of one broken clause after another, until one shows."""
    for breach, style in product(brief.breaches, (Script.recorded, Script.copied)):
        write = partial(_write_tree, job, brief, breach, where, style)
        crash = "the library crashed or hung while its calls were recorded"
        text = job.write(write, f"{style.__name__} script for {breach.clause}", crash)
        # Simulated devices get the values of a race right.
        wanted = Ending(0 if breach.is_a_race else 1, _sign(brief, breach))
        if text and job.report(number, text, _run(text, brief, breach, where, job.seconds), wanted):
            return True
    return False


def _write_tree(job: _Job, brief: Brief, breach: Breach, where: Where, style: Callable[[Script], str]) -> str:
    with chdir(folders.USERS):
        adapter = load_adapter(job.backend)
    signal.setitimer(signal.ITIMER_REAL, job.seconds + _RECORDING_SECONDS)
    gpus = job.simulated if job.simulated > 2 else _accelerators(brief)
    header = _header(adapter, [breach.clause, breach.promise], where, gpus, brief.reuse)
    return header + style(Script(brief, breach, adapter, job.seconds))


def _sign(brief: Brief, breach: Breach) -> str:
    """What a script must print. An error of the right type from another function is another bug."""
    if breach.is_a_race:
        return _RACES_ALIKE
    origin = brief.raised and brief.raised["origin"]
    if breach.is_an_error and origin and not breach.has_misplaced_weight:
        return f", in {origin.rpartition('.')[2]}\n"
    return "Timeout" if breach.clause == "accepts-valid.no-hang" else "BUG: "


def _run(text: str, brief: Brief, breach: Breach, where: Where, seconds: float) -> Ending:
    def prepare() -> None:
        if where == "simulated":
            simcuda.set_address_reuse("immediate" if brief.reuse == "immediate" else "never")
        if breach.is_a_race:
            simcuda.track_races()

    def finish() -> None:
        for race in simcuda.take_races() if breach.is_a_race else ():
            print(race, _RACES_ALIKE if _is_alike(race, breach.observed["race"]) else "")

    # Twice a step's time, so that a script can see a hang itself.
    if where == "real":
        return run(text, 2 * seconds + _START_SECONDS, None)
    return run(text, 2 * seconds, prepare, finish)


def _is_alike(race: simcuda.Race, wanted: Json) -> bool:
    """Whether it is at the finding's lines of the library. A script may hold a copy of those."""

    def bare(text: str) -> str:
        """A copy has each statement on one line, with other quotes."""
        return re.sub(r"[\s'\",]", "", text)

    def is_at(frames: tuple[simcuda.Frame, ...], lines: list[Json]) -> bool:
        texts = [bare(linecache.getline(file, line)) for file, line, _ in frames]
        return not lines or any(bare(lines[0]["text"]) in text for text in texts)

    first, second = wanted["first"], wanted["second"]
    if (race.first.kind, race.second.kind) != (first["kind"], second["kind"]):
        return False
    later = (
        (race.freed_at, wanted["freed_at"]) if wanted["freed_at"] else (race.second.frames, second["lines"])
    )
    return is_at(race.first.frames, first["lines"]) and is_at(*later)


def _header(
    adapter: Adapter, about: list[str], where: Where, accelerators: int, reused: str = "never"
) -> str:
    """`about` is the clause, and then the lines that explain it."""
    lines = [
        f"{adapter.name or type(adapter).__name__} {adapter.version} breaks {about[0]}:",
        *about[1:],
        "",
        "Exits with 1 if the bug shows, 0 if it does not, and 2 if anything else fails.",
    ]
    gpus = {2: "two GPUs", 3: "three GPUs", 4: "four GPUs"}.get(accelerators, "a GPU")
    count = f" --count {accelerators}" if accelerators > 2 else ""
    reuse = " --reuse immediate" if reused == "immediate" else ""
    if about[0].startswith("no-race"):
        lines += [
            f"Seen with torch {torch.__version__}, on simulated CUDA devices. It uses {gpus}.",
            "On a GPU the output is wrong only sometimes, and on simulated devices never.",
            f"To see the race on every run: python -m offcheck.simcuda{count}{reuse} --races THIS_FILE",
        ]
    elif where == "cpu":
        lines.append(f"Seen with torch {torch.__version__}. It needs no GPU.")
    else:
        lines.append(f"Seen with torch {torch.__version__}, on {where} CUDA devices.")
        command = f"python -m offcheck.simcuda{count}{reuse} THIS_FILE"
        lines.append(f"It uses {gpus}. To simulate that, run: {command}")
    if reuse and not about[0].startswith("no-race"):
        lines.append("It may show only when a freed address is used again, which that option makes certain.")
    text = "\n".join(lines).replace("\\", "\\\\").replace('"""', '\\"\\"\\"')
    return f'"""{text}\n"""\n\n'
