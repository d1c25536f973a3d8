"""The script of a finding in a real model. It holds copies of the functions that the worker called."""

import json
import pprint
import tempfile
from collections.abc import Callable
from importlib import import_module
from itertools import starmap
from pathlib import Path
from typing import Any

import torch

from offcheck.adapter import Adapter
from offcheck.models import functions, hub, loras, saved, specimen, steps
from offcheck.models.generated.kinds import SOURCE, Design, design_of
from offcheck.models.generated.layers import marked
from offcheck.models.generated.net import seeded
from offcheck.models.recipe import Recipe, make_inputs
from offcheck.models.repertoire import (
    AGAIN,
    READS,
    RUNS,
    Repertoire,
    device_for,
    for_generated,
    placing_of,
    split,
)
from offcheck.options import chosen_in
from offcheck.scripts import twins
from offcheck.scripts.brief import Unscriptable
from offcheck.scripts.definitions import Definitions
from offcheck.scripts.syntax import indent
from offcheck.scripts.write import CRASH, OTHER_ERRORS
from offcheck.wire import Json
from offcheck.worker.declaration import offered_by

_VARIABLES = (
    "source",
    "inputs",
    "checkpoint",
    "others",
    "scratch",
    "twin",
    "model",
    "expected",
    "observed",
    "device",
    "dtype",
    "build",
    "flaws",
)
SCALES = ".scales"
"""How the engine ends the path of a weight to name its scales."""
_EVEN = "os.environ['MKL_CBWR'] = 'AUTO'  # or a weight that is mapped from a file is summed in another order"
_OF_RESULTS = ("same-output", "round-trip.saved", "round-trip.state", "round-trip.ties-once")


class RealScript:
    """Raises `Unscriptable` where there can be none."""

    def __init__(self, finding: Json, adapter: Adapter) -> None:
        self._finding, self._case = finding, finding["real"]
        model, operations = self._case["model"], offered_by(adapter)
        generated = for_generated(adapter, operations) if model["source"] == SOURCE else None
        self._repertoire = generated or Repertoire(adapter, operations)
        self._design = design_of(model, generated.kinds) if generated else None
        self._way = self._repertoire.ways[self._case["layout"]["way"]]
        self._placing = placing_of(self._case["layout"])
        self._definitions = Definitions(adapter, _VARIABLES)

    def text(self) -> str:
        if self._case.get("fault") or self._clause.startswith(("no-race", "bounded-memory.peak")):
            raise Unscriptable(f"there is no check of a real model for {self._clause}")
        self._form = chosen_in(self._case["model"].get("options", ()))
        with tempfile.TemporaryDirectory() as folder:
            if self._design:
                self._specimen: specimen.Specimen = specimen.designed(self._design)
            else:
                recipe = Recipe(**json.loads(self._case["model"]["recipe"]))
                loads = self._repertoire.loads
                self._specimen = specimen.specimen_of(recipe, f"{folder}/checkpoint", loads, self._form)
                self._files = sorted({each.name for each in Path(folder).glob("checkpoint/**/*")})
        self._recipe = self._specimen.recipe
        names = self._case["steps"][: self._finding["step"]]
        twin = [self._twin(), *(self._step(name, "twin") for name in names)]
        offloaded = [self._place(), *(self._step(name, "model") for name in names)]
        if self._clause == "bounded-memory.leak":
            for side in (twin, offloaded):
                side[0].append("before = allocated(device)")
            twin.append(["del expected", "allowed = allocated(device) - before"])
        main = [
            *self._start(),
            "",
            *(it for each in twin for it in each),
            "",
            *(it for each in offloaded[:-1] for it in each),
        ]
        main += [*self._judged(offloaded[-1]), "print('The bug does not show.')"]
        first = [OTHER_ERRORS, *[CRASH] * (self._clause == "accepts-valid.no-crash")]
        first += [_EVEN] * (self._clause == "same-output.values")
        standard, others, copies = self._definitions.needed_by("\n".join([*first, *main]))
        head = "\n\n".join(["\n".join(standard), *first, "\n".join(others)])
        return "\n\n\n".join([head, *copies, "\n".join(main)]) + "\n"

    @property
    def _clause(self) -> str:
        return str(self._finding["breach"]["clause"])

    def _name(self, value: Any) -> str:
        if (name := self._definitions.name_of(value)) is None:
            raise Unscriptable(f"{value!r} is not defined at the top of a module")
        return name

    def _users(self, source: str) -> str:
        return f"{self._name(twins.users_function)}({source!r})"

    def _start(self) -> list[str]:
        recipe, made = self._recipe, self._name(make_inputs)
        lines = ["torch.set_grad_enabled(False)"]
        lines.append(f"device, dtype = {self._placing['device']!r}, {self._placing['dtype']}")
        if self._design:
            lines += ["", "def build():", f"    return {self._built(self._design)}", ""]
        elif recipe.library == specimen.FUNCTION:
            lines.append(
                f"source, inputs = {self._name(functions.model_from)}({self._users(recipe.architecture)})"
            )
            lines += [f"source, _ = {self._name(loras.taken_off)}(source)"] * bool(recipe.lora)
        elif recipe.weights:
            original = repr(recipe.weights)
            if not Path(recipe.weights).is_dir():
                lines.append("import huggingface_hub")
                top = "model_index.json" if "model_index.json" in self._files else "config.json"
                at = hub.address_of(recipe.weights) or hub.Address(recipe.weights, "", None)
                file = f"{at.repository!r}, {at.below(top)!r}, revision={at.revision!r}"
                original = f"os.path.dirname(huggingface_hub.hf_hub_download({file}))"
            lines += ["scratch = tempfile.TemporaryDirectory()", "tempfile.tempdir = scratch.name"]
            lines.append("# The library gets a copy, as it may write to it.")
            lines.append(f"others = lambda _, names: set(names).difference({_literal(self._files)})")
            lines.append(
                f"checkpoint = shutil.copytree({original}, tempfile.mkdtemp() + '/copy', ignore=others)"
            )
        else:
            build = self._name(specimen.library(recipe.library).build)
            cast = f".to(torch.{recipe.dtype})" * (recipe.dtype != "float32")
            lines.append(f"source = {build}({recipe.architecture!r}, {_literal(recipe.config)}){cast}")
            if recipe.generation and self._specimen.model.can_generate():
                lines.append(f"source.generation_config.update(**{_literal(recipe.generation)})")
        if recipe.inputs or recipe.library != specimen.FUNCTION:
            lines.append(f"inputs = {made}({_literal(recipe.inputs)})")
        if form := self._form | ({"quantization": recipe.quantization} if recipe.quantization else {}):
            write = self._name(specimen.library("transformers").write_checkpoint)
            written = [
                "checkpoint = tempfile.mkdtemp()",
                f"source = {write}(source, checkpoint, {_literal(form)})",
            ]
            lines += written * (not recipe.weights)
        elif self._specimen.checkpoint and not recipe.weights:
            lines += ["checkpoint = tempfile.mkdtemp()", "source.save_pretrained(checkpoint)"]
        if recipe.lora and not self._repertoire.loads:
            if recipe.weights:
                raise Unscriptable("there is no script for a LoRA at full size with this backend")
            lines.append(f"source = {self._name(loras.with_lora)}(source, {_literal(recipe.lora)}).eval()")
        if self._specimen.checkpoint and "surgery" not in self._case["steps"]:
            lines.append("os.chdir(tempfile.mkdtemp())  # for what the library leaves in the current folder")
        if options := self._case.get("options"):
            lines.append(f"vars(adapter)['_offcheck_chosen'] = {options!r}")
        if self._case["layout"].get("relative"):
            lines.append("checkpoint = os.path.relpath(checkpoint)")
        return lines

    def _class(self) -> str:
        model = self._specimen.model
        is_plain = steps.loader_of(model) is type(model) and not self._recipe.weights
        return "type(source)" if is_plain else self._name(steps.loader_of(model))

    def _built(self, design: Design) -> str:
        def layer(make: Any, attributes: list[str]) -> str:
            given = ", ".join([self._name(make), *map(repr, attributes)])
            return f"{self._name(marked)}({given})" if attributes else given

        lists = (f"{key}=[{', '.join(starmap(layer, each))}]" for key, each in design.layers.items())
        return f"{self._name(seeded)}({self._name(design.host)}, blocks={design.blocks}, {', '.join(lists)})"

    def _plain(self) -> str:
        if self._design:
            return "build()" if self._placing["dtype"] == torch.float32 else "build().to(dtype)"
        if self._specimen.checkpoint is None and self._specimen.rebuilt:
            built = f"{self._name(functions.model_from)}({self._users(self._recipe.architecture)})[0]"
            return f"{self._name(steps.in_dtype)}({built}, dtype)"
        if self._specimen.checkpoint is None:
            return f"{self._name(steps.copied)}(source, dtype)"
        return f"{self._name(steps.pretrained)}({self._class()}, checkpoint, dtype)"

    def _call(
        self, function: Callable[..., Any], first: list[str], name: str | None = None, /, **more: str
    ) -> str:
        blocks = steps.blocks_of(self._specimen.model) if self._case["layout"].get("preload") else []
        offered = {
            key: _literal(value)
            for key, value in (
                {"budgets": None, "blocks": blocks, "lora": self._recipe.lora} | self._placing
            ).items()
        }
        offered |= {key: key for key in ("device", "dtype", "adapter", "checkpoint")}
        offered |= {"cls": self._class(), "folder": "tempfile.mkdtemp()", "model": self._plain()}
        dtype = self._placing["dtype"]
        cast = "dtype" if self._specimen.dtype_of_inputs(dtype) == dtype else "torch.float32"
        offered |= {
            "fresh": self._plain(),
            "inputs": f"{self._name(steps.moved)}(inputs, {more.pop('start', 'device')}, {cast})",
        }
        offered = {key: offered[key] for key in functions.FOR_SURGERY} if name else offered | more
        given = steps.arguments(function, offered, skip=len(first))
        return f"{name or self._name(function)}({', '.join([*first, *map('='.join, given.items())])})"

    def _prepared(self, side: str) -> tuple[list[str], str]:
        """The lines that come before placing, and the model that they leave."""
        self._repertoire.compiled = False
        before = self._case["layout"].get("before", ())
        lines = [line for name in before for line in self._step(name, side)]
        return ([f"{side} = {self._plain()}", *lines], side) if lines else ([], self._plain())

    def _twin(self) -> list[str]:
        lines, model = self._prepared("twin")
        model = self._call(self._way.plain, [model]) if self._way.plain else model
        stays = self._placing["device"] == "cpu" and getattr(self._specimen.model, "is_quantized", False)
        return [*lines, f"twin = {model}" + ".to(device)" * (not stays)]

    def _place(self) -> list[str]:
        lines, model = self._prepared("model")
        return [*lines, f"model = {self._call(self._way.place, [], model=model)}"]

    def _step(self, written: str, side: str) -> list[str]:
        name, options = split(written)
        step = self._repertoire.step(name, self._way, self._case.get("surgery"), options)
        if step is None:
            raise Unscriptable(f"there is no step `{name}`")
        function = step.plain if side == "twin" and step.plain else step.take
        surgery = self._users(self._case["surgery"]) if name == "surgery" else None
        elsewhere = "device" if side == "twin" else repr(device_for(options, self._placing["device"]))
        start = elsewhere if "inputs" in options else "device"
        call = self._call(
            function, [side], surgery, options=_literal(options), elsewhere=elsewhere, start=start
        )
        seed = [] if self._design else ["torch.manual_seed(1)"]
        seed += ["random.seed(1)", f"{self._name(import_module('numpy'))}.random.seed(1)"] * (
            name == "surgery"
        )
        if name in (*RUNS, *READS) or step.saves:
            return [*seed, f"{'expected' if side == 'twin' else 'observed'} = {call}"]
        lines = [*seed, f"{side} = {self._name(steps.edited)}({side}, {call})"]
        if AGAIN in options and side == "model":
            lines.append(f"model = {self._call(self._way.place, [], model='model')}")
        return lines

    def _judged(self, last: list[str]) -> list[str]:
        subject = self._finding["breach"]["evidence"]["subject"]
        if self._clause == "round-trip.untouched":
            written = f"{self._name(twins.last_written)}(checkpoint)"
            check = [f"if {written} != before:", "    sys.exit('BUG: the checkpoint was written to')"]
            return [f"before = {written}", "try:", *indent(last), "finally:", *indent(check)]
        name = split(["", *self._case["steps"]][self._finding["step"]])[0]
        saves = name in self._repertoire.own and self._repertoire.own[name].saves
        if saves:
            original = "checkpoint" if self._specimen.checkpoint else None
            given = f"observed, {self._class()}, dtype, {original}, inputs"
            last = [*last, f"flaws = {self._name(saved.flaws_of)}({given})"]
        if raised := self._finding["raised"]:
            caught = [
                f"if type(error).__name__ != {raised['error']!r}:",
                "    raise",
                "traceback.print_exc()",
            ]
            caught.append(
                f"sys.exit({'BUG: the twin takes this step, but here it raises ' + raised['error']!r})"
            )
            return ["try:", *indent(last), "except Exception as error:", *indent(caught)]
        if self._clause == "accepts-valid.no-crash":
            return last
        if saves and self._clause not in _OF_RESULTS:
            return [*last, f"{self._name(twins.check_flaws)}(flaws)"]
        if saves:
            result = self._name(saved.result_of)
            last = [*last, f"expected, observed = {result}(expected), {result}(observed)"]
        if self._clause.startswith(_OF_RESULTS):
            return [*last, f"{self._name(twins.check_result)}(expected, observed, {subject.get('path')!r})"]
        if self._clause == "bounded-memory.leak":
            more = "f'BUG: {kept} more bytes stay on the device than for the twin'"
            grown = ["del observed", "if (kept := allocated(device) - before - allowed) > 0:"]
            return [*last, *grown, f"    sys.exit({more})"]
        if self._clause == "placement.execution":
            return [*last, f"{self._name(twins.check_accelerated)}(observed)"]
        if subject["kind"] != "tensor":
            raise Unscriptable(f"there is no check for {self._clause}")
        expected = self._finding["breach"]["evidence"]["expected"]
        path = repr(subject["path"])
        if isinstance(expected, dict) and "storage" in expected:
            return [*last, f"{self._name(twins.check_tie)}(model, {path}, {expected['storage']['path']!r})"]
        if isinstance(expected, dict) and "class" in expected:
            return [*last, f"{self._name(twins.check_class)}(twin, model, {path})"]
        if subject["path"].endswith(SCALES):
            return [
                *last,
                f"{self._name(twins.check_scales)}(twin, model, {subject['path'].removesuffix(SCALES)!r})",
            ]
        if self._clause.startswith(("stays-meta", "placement")):
            resident = "resident" in (expected.get("rest") or ())
            return [*last, f"{self._name(twins.check_placeholder)}(model, {path}, {not resident})"]
        if self._clause == "same-state.values":
            return [*last, f"{self._name(twins.check_stored)}(twin, model, adapter, {path})"]
        removed = self._clause.startswith("clean-removal")
        return [*last, f"{self._name(twins.check_tensor)}(twin, model, {path}, values={removed})"]


def _literal(value: Any) -> str:
    """A configuration may hold an infinity, which Python does not print as it reads it."""

    class Spelled(float):
        def __repr__(self) -> str:
            return f"float('{float(self)}')"

    def exact(each: Any) -> Any:
        if isinstance(each, dict):
            return {key: exact(item) for key, item in each.items()}
        if isinstance(each, list):
            return [exact(item) for item in each]
        return Spelled(each) if isinstance(each, float) and each - each != 0 else each

    text = pprint.pformat(exact(value), width=100, compact=True, sort_dicts=False)
    return text.replace("\n", "\n    ")
