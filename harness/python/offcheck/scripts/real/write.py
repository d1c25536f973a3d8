"""From a finding in a real model to the drafts of its script."""

import copy
import inspect
import os
import re
import tempfile
from collections.abc import Callable
from importlib import import_module
from traceback import format_exception
from typing import Any, NamedTuple

import torch

from offcheck.adapter import Adapter
from offcheck.contract import Checkpoint
from offcheck.models import functions, saved, specimen, steps
from offcheck.models.generated.kinds import SOURCE, design_of
from offcheck.models.inside import scales_of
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
from offcheck.scripts.real import checks, tidy
from offcheck.scripts.real.building import Builder, Noise
from offcheck.scripts.real.recorder import VARIABLES, Recorded, Recorder
from offcheck.scripts.real.store import stored_value
from offcheck.scripts.syntax import used_names
from offcheck.scripts.wrapping import wrapped
from offcheck.scripts.write import CRASH, OTHER_ERRORS
from offcheck.wire import Json
from offcheck.worker import folders
from offcheck.worker.choices import choosing
from offcheck.worker.declaration import offered_by

_EVEN = "os.environ['MKL_CBWR'] = 'AUTO'  # or a weight that is mapped from a file is summed in another order"
_ELSEWHERE = "os.chdir(tempfile.mkdtemp())  # the library writes to the current folder"
_OF_RESULTS = ("same-output", "round-trip.saved", "round-trip.state", "no-race")
_OTHER_NAMES = ("config", "scratch", "tensor", "before", "allowed", "error", "files", "parts")
_FOR_TREES = {name for name, _ in inspect.getmembers(helpers, inspect.isfunction)} - {
    "allocated",
    "tree_leaves",
    "tree_map",
}


class Care(str):
    """A statement that sets things up as the worker does, and that few bugs need."""


class Draft(NamedTuple):
    text: str
    control: str
    """The same without offloading. Unless that exits with 0, the script shows something else than the bug."""

    @property
    def lines(self) -> int:
        return self.text.count("\n")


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
        self._compares = False
        """Whether the check would serve for two models that are not offloaded."""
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
        recorder.run(Care(no_grad) if self._finding["raised"] else no_grad)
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
            self._check += self._judge()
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
        return self._breach.clause.startswith((*_OF_RESULTS, "same-state.values", "clean-removal"))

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
        recorded = self._call(function, [model], given, fails)
        if recorded.error or (fails and self._breach.is_fatal and not again):
            return recorded
        if step.saves:
            recorder.assign("expected" if side == "reference" else "got", recorded)
        elif name not in (*RUNS, *READS):
            if steps.edited(model, recorded.result) is not model:
                recorder.assign(side, recorded)
        elif is_last and self._breach.clause.startswith((*_OF_RESULTS, "placement.execution")):
            recorder.assign("expected" if side == "reference" else "got", recorded)
        return self._place(is_last) if again else recorded

    def _judge(self) -> list[str]:
        """The statements after the last step. Those that go around it come from `_guarded`."""
        breach, variables = self._breach, self._variables
        clause, path, device = breach.clause, breach.subject.get("path"), breach.subject.get("device")
        if self._finding["raised"] or clause in ("accepts-valid.no-crash", "round-trip.untouched"):
            return []
        if isinstance(variables.get("got"), Checkpoint):
            return self._judge_checkpoint(clause, path)
        if clause == "bounded-memory.leak":
            kept = f"torch.cuda.memory_allocated({device!r}) - before - allowed"
            return [
                "gc.collect()",
                f"got = {kept}",
                *checks.bug_if("got > 0", "bytes left on the GPU:", "got"),
            ]
        if clause == "bounded-memory.peak":
            most = breach.expected["at-most"]
            message = f"it should take at most {most} more bytes of the GPU, and takes"
            return [
                f"got = allocated({device!r}, 'peak') - before",
                *checks.bug_if(f"got > {most}", message, "got"),
            ]
        if clause.startswith((*_OF_RESULTS, "placement.execution")) and "got" in variables:
            expected, got = variables["expected"], variables["got"]
            first = next((path for path, _ in steps.tensors_in(expected)), None)
            if clause == "placement.execution":
                return checks.bug_if(
                    "not any(torch.is_tensor(x) and x.is_cuda for x in tree_leaves(got))",
                    "the model now computes on the CPU",
                )
            self._compares = True
            return checks.results(expected, got, first if breach.is_a_race else path)
        if breach.subject["kind"] != "tensor":
            raise Unscriptable(f"there is no check for {clause}")
        name, reference, model = str(path), variables["reference"], variables["model"]
        if name.endswith(checks.SCALES) and self._is_module("model"):
            return checks.scales(
                self.builder.name(scales_of), name.removesuffix(checks.SCALES), reference, model
            )
        if clause == "same-state.values" and (lines := self._judge_store(name)) is not None:
            return lines
        self._compares = (
            clause.startswith(("same-state", "clean-removal", "ties-hold")) and "slot" not in breach.expected
        )
        return checks.state(breach, reference, model)

    def _judge_checkpoint(self, clause: str, path: str | None) -> list[str]:
        name, variables = self.builder.name, self._variables
        if clause in ("round-trip.saved", "round-trip.ties-once"):
            read = f"expected, got = {name(saved.result_of)}(expected), {name(saved.result_of)}(got)"
            expected, got = (saved.result_of(variables[side]) for side in ("expected", "got"))
            return [read, *checks.results(expected, got, path)]
        original = "checkpoint" if self.builder.specimen.checkpoint else None
        given = f"got, {name(self.builder.cls)}, {self._placing['dtype']}, {original}, inputs"
        return [f"got = {name(saved.flaws_of)}({given})", *checks.flaws(clause)]

    def _judge_store(self, name: str) -> list[str] | None:
        """None if the tensor is resident."""
        recorder, (wanted, lookup) = self._recorder, checks.slot(self._variables["reference"], name)
        if not self._is_module("model"):
            recorder.run(f"model = {self.builder.name(steps.root_of)}(model)")
        model = self._variables["model"]
        read = recorder.call(stored_value, self._adapter, model, name)
        if read.error:
            self._last = read
            return []
        if read.result is not None:
            recorder.assign("got", read)
            return checks.tensors(name, wanted, read.result, f"reference{lookup}", "got")
        recorder.lines.remove(read)
        found, lookup = checks.slot(model, name)
        if not found.is_meta:
            return None
        # Where a mended library would keep it, only the adapter can say.
        lost = (
            f"model{lookup}.is_meta and {self.builder.name(stored_value)}(adapter, model, {name!r}) is None"
        )
        return checks.bug_if(lost, f"{name} has no value, in the model or in its store")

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

    def drafts(self, most_lines: int) -> list[Draft]:
        """The shortest first. Settings are left out only of one that has more lines than that."""
        # A check may read the adapter's own state, which the steps must then keep up to date.
        self._draft(self._recorder.statements(()), (), {})
        recorded = self._recorder.statements(self._definitions.members)
        drafts = [self._draft(recorded, without, {}) for without in ((Noise, Care), (Care,), ())]
        shortest = drafts[0]
        module = self._finding["site"]["module"] if self.failing_line else None
        for shorter in self.builder.shorter(self._placing, module) if shortest.lines > most_lines else ():
            shortest = min(shortest, self._draft(recorded, (Noise, Care), shorter), key=lambda it: it.lines)
            if shortest.lines <= most_lines:
                break
        return [*dict.fromkeys([shortest, *drafts])]

    def _draft(
        self, recorded: dict[Recorded, list[str]], without: tuple[type, ...], shorter: dict[str, str]
    ) -> Draft:
        def written(part: list[str | Recorded]) -> list[str]:
            lines: list[str] = []
            for each in (each for each in part if not isinstance(each, without)):
                statements = recorded[each] if isinstance(each, Recorded) else [each]
                is_guarded = each is self._last and (
                    self._finding["raised"] or not self._check or self._last.error
                )
                lines += self._guarded(statements) if is_guarded else statements
            return [self._plainly(each) if without else tidy.with_copied_inputs(each) for each in lines]

        start, reference, model, check = map(
            written, (self._start, self._reference, self._offloaded, self._check)
        )
        start = [shorter.get(each.partition(" = ")[0], each) for each in start]
        # A first use of the GPU takes memory that is not the library's.
        needed = used_names(*check) & {"reference", "expected", "allowed"} or self._breach.is_about_memory
        again = [tidy.renamed(each, {"reference": "model", "expected": "got"}) for each in reference]
        control = [*start, *reference, *([*again, *check] if self._compares else [])]
        main = [*start, *(reference if needed else []), *model, *check]
        if without:
            main, control = tidy.saved_once(main), tidy.saved_once(control)
        control_text = self._assemble(control)
        return Draft(self._assemble(main), control_text)

    def _plainly(self, statement: str) -> str:
        """Without what only reads, or asks for that which would happen anyway."""
        if re.fullmatch(r"model\.hf_device_map = .*|[\w.]+\.(get_\w+|to_dict)\(\)", statement):
            return ""
        if ".from_pretrained(checkpoint" not in statement:
            return statement
        if self.builder.specimen.dtype == torch.float32 and not self.builder.specimen.recipe.weights:
            statement = re.sub(r", (torch_)?dtype=torch\.float32(?=[,)])", "", statement)
        if "disk" not in self._placing.get("device_map", {"": "disk"}).values():
            statement = re.sub(r", offload_folder=folder(?=[,)])", "", statement)
        return statement

    def _assemble(self, statements: list[str]) -> str:
        if not used_names(*(it for it in statements if "_offcheck_chosen" not in it)) & {"adapter"}:
            statements = [it for it in statements if "_offcheck_chosen" not in it]
        main = "\n".join(tidy.tidied(statements))
        first = [OTHER_ERRORS, *[CRASH] * (self._breach.clause == "accepts-valid.no-crash")]
        first += [_EVEN] * (self._breach.clause == "same-output.values")
        first += [f"sys.path.insert(0, {it!r})" for it in dict.fromkeys(self.builder.search_path.values())]
        standard, others, copies = self._definitions.needed_by("\n".join([*first, main]))
        copies = [re.sub(r":\n\n(?= )", ":\n", each) for each in copies]
        found = {
            f"sys.path.append({os.path.join(folders.USERS, it).removesuffix('/.')!r})"
            for it in self.builder.search_path.values()
        }
        others = [line for line in others if line not in found]
        head = "\n".join([*standard, "", *first, *others])
        return wrapped(("\n\n\n" if copies else "\n\n").join([head, *copies, main])) + "\n"
