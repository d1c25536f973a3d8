"""From a finding in a real model to the statements of its script."""

import copy
import inspect
import os
import tempfile
from collections.abc import Callable, Collection
from functools import partial
from importlib import import_module
from traceback import format_exception
from typing import Any

import torch

from offcheck.adapter import Adapter
from offcheck.models import functions, running, specimen, steps
from offcheck.models.generated.kinds import SOURCE, design_of
from offcheck.models.repertoire import (
    AGAIN,
    READS,
    RUNS,
    Repertoire,
    device_for,
    for_generated,
    placing_of,
    split,
    takes,
)
from offcheck.scripts import helpers
from offcheck.scripts.brief import Breach, Unscriptable
from offcheck.scripts.definitions import Definitions
from offcheck.scripts.real import checks, oneshot, tidy
from offcheck.scripts.real.building import Builder
from offcheck.scripts.real.drafts import Care, Drafter, Form, Parts
from offcheck.scripts.real.judging import OF_RESULTS, Judge
from offcheck.scripts.real.recorder import VARIABLES, Recorded, Recorder
from offcheck.wire import Json
from offcheck.worker.choices import choosing
from offcheck.worker.declaration import offered_by

_ELSEWHERE = "os.chdir(tempfile.mkdtemp())  # the library writes to the current folder"
_OTHER_NAMES = (
    *("config", "scratch", "tensor", "before", "allowed", "error", "files", "parts"),
    *("weights", "source", "wanted", "weight", "compressor"),
)
_FOR_TREES = {name for name, _ in inspect.getmembers(helpers, inspect.isfunction)} - {
    "allocated",
    "tree_leaves",
    "tree_map",
}


class RealScript:
    """Takes the case's steps as it is made, and changes the adapter. Raises `Unscriptable`."""

    def __init__(self, finding: Json, adapter: Adapter, traces: bool) -> None:
        self._finding, self._case, self._adapter = finding, finding["real"], adapter
        self._breach = Breach.parse(finding["breach"])
        if self._case.get("fault"):
            raise Unscriptable("a script cannot inject a fault into a real model")
        model, operations = self._case["model"], offered_by(adapter)
        generated = for_generated(adapter, operations) if model["source"] == SOURCE else None
        self._repertoire = generated or Repertoire(adapter, operations)
        self._way = self._repertoire.ways[self._case["layout"]["way"]]
        self._placing = placing_of(self._case["layout"])
        self._steps: list[str] = self._case["steps"][: finding["step"]]
        self._definitions = Definitions(adapter, (*VARIABLES, *_OTHER_NAMES), _FOR_TREES)
        self._recorder = Recorder(adapter, self._definitions)
        self._variables = self._recorder.namespace
        design = design_of(model, generated.kinds) if generated else None
        self.builder = Builder(model, design, self._repertoire.loads, self._recorder, self._definitions)
        self._oneshot: oneshot.Oneshot | None = None
        if traces:
            # What is imported later is not recorded.
            if {"decode", "generate"} & {split(each)[0] for each in self._steps}:
                specimen.library("transformers")
            self._recorder.trace()
        self._record()

    def _record(self) -> None:
        recorder, builder, layout = self._recorder, self.builder, self._case["layout"]
        self._start = recorder.part()
        no_grad = "torch.set_grad_enabled(False)"
        # A pipeline turns gradients off itself.
        is_off = not isinstance(builder.specimen.model, torch.nn.Module) and not self._breach.is_about_memory
        recorder.run(Care(no_grad) if self._finding["raised"] or is_off else no_grad)
        builder.start()
        if builder.specimen.recipe.library == SOURCE or builder.specimen.recipe.weights:
            recorder.run("torch.manual_seed(0)")
        builder.inputs(self._placing["device"], self._placing["dtype"])
        self._inputs = copy.deepcopy(self._variables["inputs"])
        if "device_map" in self._placing:
            recorder.run(f"device_map = {self._placing['device_map']!r}")
        if options := self._case.get("options"):
            recorder.lines.append(f"vars(adapter)['_offcheck_chosen'] = {options!r}")
        here, place = tempfile.mkdtemp(), len(self._start)
        if builder.specimen.checkpoint and "surgery" not in self._steps:
            os.chdir(here)
        if layout.get("relative") and builder.specimen.checkpoint:
            recorder.run("checkpoint = os.path.relpath(checkpoint)")
        with choosing(self._adapter, options or {}):
            self._reference = recorder.part()
            self._side("reference")
            self._offloaded = recorder.part()
            self._last = self._side("model")
            self._check = recorder.part()
            self._judge = Judge(self._breach, recorder, builder, self._placing, self._inputs, self._oneshot)
            if not self._finding["raised"]:
                self._check += self._judge.check()
            self._last = self._judge.unreadable or self._last
        if os.listdir(here) or layout.get("relative"):
            self._start.insert(place, _ELSEWHERE)

    def _side(self, side: str) -> Recorded | None:
        """Takes one model through the steps. Returns the last call."""
        recorder, device, clause = self._recorder, self._placing["device"], self._breach.clause
        self._repertoire.compiled = False
        before = self._case["layout"].get("before", ())
        if side == "reference" or takes(self._way, "model"):
            self.builder.plain(side, self._placing["dtype"])
            for written in before:
                self._step(written, side, False)
        last = None
        if side == "model":
            last = self._place(is_last=not self._steps)
        else:
            if self._way.plain:
                given = self._arguments(self._way.plain, {}, skip=1)
                recorder.assign(
                    side, recorder.call(self._way.plain, self._variables[side], **given).must_work()
                )
            if device != "cpu":
                recorder.run(f"reference.to({device!r})")
        edits = [number for number, each in enumerate(self._steps) if split(each)[0] not in (*RUNS, *READS)]
        live = f"torch.cuda.memory_allocated({device!r})"
        for number, written in enumerate(self._steps):
            if clause == "bounded-memory.leak" and number == max(edits, default=-1) + 1:
                recorder.lines.append(f"before = {live}")
            last = self._step(written, side, is_last=number + 1 == len(self._steps))
        if clause == "bounded-memory.leak" and side == "reference":
            recorder.lines.append(f"allowed = max({live} - before, 0)")
        return last

    @property
    def _compares_values(self) -> bool:
        return self._breach.clause.startswith((*OF_RESULTS, "same-state.values", "clean-removal"))

    def _is_module(self, side: str) -> bool:
        return isinstance(self._variables[side], torch.nn.Module)

    def _arguments(self, function: Callable[..., Any], offered: Json, skip: int) -> Json:
        """Runs the lines that make those which are variables of the script."""
        opened, recorder = self.builder.specimen, self._recorder
        blocks = steps.blocks_of(opened.model) if self._case["layout"].get("preload") else []
        given = {"budgets": None, "blocks": blocks, "lora": opened.recipe.lora, "cls": self.builder.cls}
        given |= (
            self._placing | {"checkpoint": None, "folder": None, "fresh": None, "adapter": None} | offered
        )
        given = steps.arguments(function, given, skip)
        if "folder" in given:
            recorder.run("folder = tempfile.mkdtemp()")
        if "fresh" in given:
            self.builder.plain("fresh", self._placing["dtype"])
        named = given.keys() & {"checkpoint", "folder", "fresh", "adapter", "device_map"}
        return given | {name: self._variables.get(name) for name in named}

    def _call(self, function: Any, args: list[Any], given: Json, fails: bool) -> Recorded:
        breach, recorder = self._breach, self._recorder
        if fails and breach.clause == "round-trip.untouched":
            recorder.lines.append("files = [file for file in Path(checkpoint).rglob('*') if file.is_file()]")
            recorder.lines.append("before = [file.stat().st_mtime_ns for file in files]")
        if fails and breach.clause == "bounded-memory.peak":
            device = breach.subject["device"]
            recorder.lines.append(f"before = allocated({device!r})")
            recorder.lines.append(f"torch.cuda.reset_peak_memory_stats({device!r})")
        recorded = recorder.call(function, *args, fatal=fails and breach.is_fatal, **given)
        may_raise = fails and (self._finding["raised"] or breach.clause == "round-trip.untouched")
        return recorded if may_raise else recorded.must_work()

    def _place(self, is_last: bool) -> Recorded:
        given = self._arguments(self._way.place, {"model": self._variables.get("model")}, skip=0)
        recorded = self._call(self._way.place, [], given, is_last)
        if recorded.result is not None:
            self._recorder.assign("model", recorded)
        return recorded

    def _step(self, written: str, side: str, is_last: bool) -> Recorded:
        (name, options), recorder, device = split(written), self._recorder, self._placing["device"]
        step = self._repertoire.step(name, self._way, self._case.get("surgery"), options)
        if step is None:
            raise Unscriptable(f"there is no step `{name}`")
        function = step.plain if side == "reference" and step.plain else step.take
        elsewhere = device if side == "reference" else device_for(options, device)
        # A model may write to its inputs.
        inputs = self._variables["inputs"] = copy.deepcopy(self._inputs)
        if "inputs" in options and elsewhere != device:
            self.builder.move_inputs("other_inputs", elsewhere)
            inputs = self._variables["other_inputs"]
        given = self._arguments(function, {"inputs": inputs, "options": options, "elsewhere": elsewhere}, 1)
        if self.builder.specimen.recipe.library != SOURCE:
            draws = (
                name not in (*READS, "forward", "decode")
                or "training" in options
                or not self._is_module(side)
            )
            recorder.run((str if draws and self._compares_values else Care)("torch.manual_seed(1)"))
        if name == "surgery":
            function = recorder.function(self.builder.users(self._case["surgery"]))
            given = {key: given[key] for key in given if key in functions.FOR_SURGERY}
            numpy = self.builder.name(import_module("numpy"))
            recorder.run(Care("random.seed(1)"), Care(f"{numpy}.random.seed(1)"))
        again = AGAIN in options and side == "model"
        model = self._variables[side]
        fails = is_last and side == "model"
        written_as = self._written_as(function, side, given, is_last) if recorder.traces else None
        recorded = self._call(function, [model], given, fails)
        recorded.written = written_as
        if recorded.error or (fails and self._breach.is_fatal and not again):
            return recorded
        if step.saves:
            recorder.assign("expected" if side == "reference" else "got", recorded)
        elif name not in (*RUNS, *READS):
            if steps.edited(model, recorded.result) is not model:
                recorder.assign(side, recorded)
        elif is_last and self._breach.clause.startswith((*OF_RESULTS, "placement.execution")):
            recorder.assign("expected" if side == "reference" else "got", recorded)
        return self._place(is_last) if again else recorded

    def _written_as(
        self, function: Any, side: str, given: Json, is_last: bool
    ) -> Callable[[str], list[str]] | None:
        """The statements for a step whose recording would be too long, if it is such a one."""
        model = self._variables[side]
        if given.get("inputs") is not self._variables["inputs"]:
            return None
        if (
            function is running.train
            and self._is_module(side)
            and not any(it.training for it in model.modules())
        ):
            back = [f"{side}.eval()"] * (not is_last)
            return lambda into: [f"{side}.train()", f"{into and f'{into} = '}{side}(**inputs)", *back]
        # Only the adapter knows how such a checkpoint is loaded.
        if oneshot.is_the_step(function) and self._breach.clause != "round-trip.loaded":
            self._oneshot = oneshot.Oneshot(self.builder.name, side, model, given["options"])
            return self._oneshot.statements
        return None

    def _guarded(self, statements: list[str]) -> list[str]:
        """The statements of the call that fails."""
        raised, seen = self._finding["raised"], self._last.error if self._last else None
        if not statements:
            raise Unscriptable("the adapter makes no call in the step that fails")
        if self._breach.clause == "round-trip.untouched":
            condition = "before != [file.exists() and file.stat().st_mtime_ns for file in files]"
            added = "sum(file.is_file() for file in Path(checkpoint).rglob('*')) != len(files)"
            check = checks.bug_if(f"({condition} or {added})", "the checkpoint was written to")
            return [tidy.block("try:", statements) + "\n" + tidy.block("finally:", check)]
        if raised:
            message = (self._breach.observed.get("error") or {}).get("message", str(seen or ""))
            guarded = statements[-1:] if seen else statements
            rest = statements[: -len(guarded)]
            return [*rest, *checks.raising("\n".join(guarded), raised["error"], message, seen)]
        if seen:
            return [*statements[:-1], *checks.raising(statements[-1], type(seen).__name__, str(seen), seen)]
        return statements

    @property
    def failing_line(self) -> str:
        """The text of the finding's line of the model, if its error came through that."""
        if self.builder.specimen.recipe.library not in specimen.LIBRARIES:
            return ""  # A script may hold a copy of it, which is laid out in another way.
        line, error = self._finding["site"]["line"], self._last and self._last.error
        return (
            str(line["text"]) if line and error and line["text"] in "".join(format_exception(error)) else ""
        )

    def drafter(self) -> Drafter:
        """What writes the drafts of these steps."""

        def parts(members: Collection[str]) -> Parts:
            recorded = self._recorder.statements(members)
            if self._last and (self._finding["raised"] or not self._check or self._last.error):
                recorded[self._last] = self._guarded(recorded[self._last])
            listed = (
                [line for each in part for line in (recorded[each] if isinstance(each, Recorded) else [each])]
                for part in (self._start, self._reference, self._offloaded, self._check)
            )
            return Parts(*listed)

        drafter = partial(
            Drafter, self._breach, self._judge.compares, self._placing, self.builder, self._definitions
        )
        # A check may read the adapter's own state, which the steps must then keep up to date.
        drafter(parts(())).draft(Form(without=()))
        return drafter(parts(self._definitions.members))
