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
from typing import TypeVar

import torch

from offcheck import simcuda
from offcheck.models import checkpoints
from offcheck.models.generated.kinds import SOURCE
from offcheck.models.specimen import LIBRARIES
from offcheck.scripts import ranks
from offcheck.scripts.brief import Breach, Brief, Unscriptable
from offcheck.scripts.header import Where, header
from offcheck.scripts.real.choosing import choose
from offcheck.scripts.real.trial import Trial
from offcheck.scripts.real.write import RealScript
from offcheck.scripts.run import Ending, in_fork, run
from offcheck.scripts.write import Script
from offcheck.wire import Json
from offcheck.worker import folders
from offcheck.worker.loading import BUILT_IN, load_adapter, packages_of
from offcheck.worker.machine import MANY_DEVICES
from offcheck.worker.real.preload import preload

_Written = TypeVar("_Written")
# What a new interpreter may take to import torch and the library.
_START_SECONDS = 120
# What recording may add to the time of the steps.
_RECORDING_SECONDS = 10
# Enough for a traceback.
_OUTPUT_TAIL = 4000
# The lines of a script that fits a bug report.
_SHORT = 30
_RACES_ALIKE = "This is the race of the finding."


@dataclass(frozen=True)
class _Job:
    backend: str
    seconds: float
    reply: Callable[[Json], None]
    simulated: int = 2
    """How many devices to simulate, if any."""

    def write(self, write: Callable[[], _Written], what: str, crash: str) -> _Written | None:
        """Writes a script in a fork, or says why there is none. That is `crash` if the fork dies."""

        def attempt() -> tuple[_Written | None, str]:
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

    def report(self, number: int, text: str, ending: Ending, wanted: Ending | None) -> bool:
        """Whether a script has shown its finding."""
        shows = wanted is not None and ending.meets(wanted)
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
    if where != "real" and any(_is_named(each["real"]["model"]["source"]) for each in findings.values()):
        preload()
    for number, finding in findings.items():
        checkpoints.guard(finding["real"]["model"]["source"])
        if where != "real":
            _import_architecture(finding["real"]["model"])
        _try_real_model(job, number, finding, where)


def _is_named(source: str) -> bool:
    return ".py" not in source and source != SOURCE


def _import_architecture(model: Json) -> None:
    """Once, and not in each fork."""
    with suppress(Exception):
        recipe = json.loads(model["recipe"])
        if recipe["library"] in LIBRARIES:
            getattr(import_module(recipe["library"]), recipe["architecture"])
        if recipe["library"] == "diffusers":
            for name in (
                name for part in recipe["config"].values() if isinstance(part, dict) for name in part
            ):
                import_module("offcheck.models.diffusers.building").class_named(name)


def _try_real_model(job: _Job, number: int, finding: Json, where: Where) -> None:
    breach, seconds = Breach.parse(finding["breach"]), job.seconds + _START_SECONDS / 2
    wanted, reuse = _wanted(breach, finding["raised"]), finding["real"].get("reuse", "never")
    for traces in (True, False):
        write = partial(_write_real, job, finding, where, traces)
        crash = "the model crashed or hung while its calls were recorded"
        for text, control, line in job.write(write, f"script for {finding['site']['key']}", crash) or ():
            ending = _run(text, reuse, breach, where, seconds)
            if line not in ending.output:
                job.report(number, text, ending, None)
            elif ending.meets(wanted) and (plainly := _run(control, reuse, breach, where, seconds)).status:
                job.report(number, control, plainly, None)
            elif job.report(number, text, ending, wanted):
                return


def _wanted(breach: Breach, raised: Json | None) -> Ending:
    """How a real model's script ends if it shows its finding."""
    if breach.is_a_race:
        return Ending(0, _RACES_ALIKE)
    if raised and breach.clause != "round-trip.untouched":
        return Ending(1, _place_of(raised))
    # A store that cannot be read shows only as a traceback.
    return Ending(1, "" if breach.clause == "same-state.values" else "BUG: ")


def _write_real(job: _Job, finding: Json, where: Where, traces: bool) -> list[tuple[str, str, str]]:
    """Each draft, its control, and a line that its traceback must have."""
    adapter, breach, case = load_adapter(job.backend), Breach.parse(finding["breach"]), finding["real"]
    signal.setitimer(signal.ITIMER_REAL, 2 * job.seconds + _START_SECONDS)
    script = RealScript(finding, adapter, traces)
    gpus = 2 if "other-gpu" in str(case["steps"]) else max(_gpus_in(case["layout"]), default=-1) + 1
    notes = script.builder.needs
    notes += ["The fault may be the edit's, and not the library's."] * ("surgery" in case["steps"])
    notes += [f"This is not promised, as {why}" for why in [finding["unpromised"]] if why]
    library = script.builder.specimen.recipe.library
    reuse = case.get("reuse", "never")
    shown_on = where if gpus or reuse != "never" else "cpu"
    top = header(adapter, finding["title"], breach, notes, shown_on, gpus, reuse, library)
    line = script.failing_line
    trial = Trial(
        lambda text, most: _run(text, reuse, breach, where, most), _wanted(breach, finding["raised"]), line
    )
    site = finding["site"]["module"] if line else None
    drafts = choose(script.drafter(), _SHORT - top.count("\n"), site, trial)

    def spread(text: str) -> str:
        return ranks.of_real_model(text, case["ranks"], gpus > 0) if "ranks" in case else text

    return [(top + spread(draft.text), spread(draft.control), line) for draft in drafts]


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
        if text and job.report(number, text, _run(text, brief.reuse, breach, where, job.seconds), wanted):
            return True
    return False


def _write_tree(job: _Job, brief: Brief, breach: Breach, where: Where, style: Callable[[Script], str]) -> str:
    with chdir(folders.USERS):
        adapter = load_adapter(job.backend)
    signal.setitimer(signal.ITIMER_REAL, job.seconds + _RECORDING_SECONDS)
    gpus = job.simulated if job.simulated > 2 else _accelerators(brief)
    notes = [f"Expected: {breach.promise}"]
    top = header(adapter, brief.title, breach, notes, where, gpus, brief.reuse)
    return f"{top}\n" + style(Script(brief, breach, adapter, job.seconds))


def _sign(brief: Brief, breach: Breach) -> str:
    """What a script must print. An error of the right type from another function is another bug."""
    if breach.is_a_race:
        return _RACES_ALIKE
    if breach.is_an_error and brief.raised and brief.raised["origin"] and not breach.has_misplaced_weight:
        return _place_of(brief.raised)
    return "Timeout" if breach.clause == "accepts-valid.no-hang" else "BUG: "


def _place_of(raised: Json) -> str:
    """How a traceback names the function that an error came from."""
    return f", in {raised['origin'].rpartition('.')[2]}\n" if raised["origin"] else "Traceback"


def _run(text: str, reuse: str, breach: Breach, where: Where, seconds: float) -> Ending:
    def prepare() -> None:
        if where == "simulated":
            simcuda.set_address_reuse("immediate" if reuse == "immediate" else "never")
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
