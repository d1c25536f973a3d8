"""One real model in a worker: opening it, placing it, and taking steps on it."""

import errno
import gc
import json
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, chdir, contextmanager, nullcontext
from dataclasses import asdict
from typing import Any

import torch

from offcheck.adapter import Adapter
from offcheck.contract import UNPROMISED, Declined, Step
from offcheck.importing import BadInput, maps
from offcheck.models import checkpoints, functions, specimen
from offcheck.models.adapted import operations_of
from offcheck.models.generated.kinds import SOURCE, design_of
from offcheck.models.recipe import Recipe, Unbuildable
from offcheck.models.repertoire import READS, RUNS, Repertoire, for_generated, placing_of, takes
from offcheck.models.steps import arguments, blocks_of, edited, loader_of, moved, not_restored, root_of
from offcheck.networks.trace import TRACE
from offcheck.networks.values import DTYPES
from offcheck.ways import Way
from offcheck.wire import Broken, Json, printable
from offcheck.worker import choices, folders
from offcheck.worker.blame import Blame
from offcheck.worker.loading import BUILT_IN_PACKAGE
from offcheck.worker.machine import Machine
from offcheck.worker.races import Tracker
from offcheck.worker.real import arithmetic, conditions, digests, warm
from offcheck.worker.real.outline import names_of, units_of
from offcheck.worker.real.watch import Watch, raised_at

_NEVER = 2**64 - 1
"""The point of a fault in a step whose points are only to be counted."""


class Session:
    def __init__(
        self, adapter: Adapter, machine: Machine, operations: Collection[str], races: Tracker | None
    ) -> None:
        self._adapter, self._machine, self._races = adapter, machine, races
        self._blame = Blame(adapter, machine.own_errors)
        self._repertoire = self._for_named = Repertoire(adapter, operations)
        self._for_generated = for_generated(adapter, operations)
        self._model: Any = None

    def answer(self, request: Json) -> Json:
        ((name, fields),) = request.items()
        try:
            with torch.no_grad(), chdir(folders.USERS if name in ("read", "open", "restore") else os.curdir):
                answer: Json = getattr(self, f"_{name}")(**fields)
            return answer
        except BadInput as error:
            return {"bad-input": printable(str(error))}

    def _can_generate(self) -> bool:
        ways = self._for_generated.ways.values() if self._for_generated else ()
        return any(self._machine.accelerators or not way.needs_accelerator for way in ways)

    def _offer(self) -> Json:
        own = self._for_named.own.values()
        steps = [
            {"name": step.name, "after": step.after and step.after.name, "promised": not step.unpromised}
            for step in own
        ]
        loads = all(takes(way, "checkpoint") or way.unpromised for way in self._for_named.ways.values())
        sample = "type:llama" if loads else "offcheck.models.sample:model"
        offloads, generated = bool(self._adapter.offloads), self._can_generate()
        return {"offer": {"steps": steps, "sample": sample, "offloads": offloads, "generated": generated}}

    def _warm(self) -> Json:
        kinds = warm.try_kinds(self._for_generated) if self._for_generated else []
        if self._machine.forks:
            warm.serve_from_forks()
        return {"warm": kinds}

    def _read(
        self,
        every_type: bool,
        map: str | None,
        surgery: str | None,
        sources: Collection[str],
        changed: Collection[str] = (),
    ) -> Json:
        if not self._repertoire.ways:
            raise BadInput("--model needs an adapter that has `dispatch`, `offload` or `ways`")
        for source in sources:
            specimen.check_source(source, self._repertoire.library)
        if surgery is not None:
            functions.check_surgery(surgery)
        types = specimen.types_of(self._repertoire.library, changed) if every_type else []
        return {"read": {"types": types, "map": None if map is None else maps.read(map)}}

    def _open(self, model: Json, folder: str) -> Json:
        self._model, self._outputs, self._folder = None, digests.Outputs(), folder
        generated = self._for_generated if model["source"] == SOURCE else None
        if model["source"] == SOURCE and not generated:
            return {"unbuilt": "the adapter does not opt in to generated models"}
        if not arithmetic.is_even():
            return {"unbuilt": arithmetic.UNEVEN}
        self._repertoire = generated or self._for_named
        ways = self._repertoire.ways.values()
        loads = any(takes(way, "checkpoint") for way in ways)
        try:
            self._specimen = opened = (
                specimen.designed(design_of(model, generated.kinds))
                if generated
                else specimen.specimen_of(self._recipe(model), f"{folder}/checkpoint", loads)
            )
        except BadInput:
            raise
        except Exception as error:
            own = isinstance(error, Unbuildable)
            return {"unbuilt": self._tidied(str(error) if own else f"it cannot be built: {_named(error)}")}
        plain = opened.model
        usable = (
            way for way in ways if way.applies(plain) and (opened.checkpoint or not takes(way, "checkpoint"))
        )
        decodes = hasattr(plain, "config_class") and specimen.library("transformers").can_decode(plain)
        outline = {
            "architecture": type(plain).__name__,
            "dtype": next(name for name, dtype in DTYPES.items() if dtype == opened.dtype),
            "recipe": None if generated else json.dumps(asdict(opened.recipe)),
            "unpromised": list(generated.unpromised.items()) if generated else [],
            "simpler": {it.name: it.simpler for it in generated.kinds.values() if it.simpler}
            if generated
            else {},
            "units": units_of(plain),
            **names_of(plain),
            "decodes": bool(decodes),
            "preloads": self._repertoire.preloads,
            "ways": [_described(way, self._repertoire.preloads and bool(blocks_of(plain))) for way in usable],
        }
        if self._machine.forks and not generated:
            gc.freeze()
        return {"opened": outline}

    def _recipe(self, model: Json) -> Recipe:
        if not model.get("recipe"):
            flags = model.get("full_size", False), model.get("retie", False)
            return specimen.recipe_for(model["source"], self._repertoire.library, *flags)
        try:
            recipe = Recipe(**json.loads(model["recipe"]))
        except (ValueError, TypeError) as error:
            raise BadInput(f"the case's `recipe` is damaged ({error}): delete that line") from None
        if recipe.library == specimen.FUNCTION and recipe.architecture != model["source"]:
            raise BadInput(
                f"the case's `recipe` is for {recipe.architecture}, not its `source`: delete that line"
            )
        return recipe

    def _restore(self) -> Json:
        self._model = None
        self._specimen.write_checkpoint()
        return {"restored": {}}

    def _place(self, layout: Json, options: Json, plain: bool, row_by_row: bool, look: Json) -> Json:
        self._model, self._in_users_edit, self._row_by_row = None, False, row_by_row
        self._private = tempfile.mkdtemp(dir=f"{self._folder}/case")
        self._adapter.reset()
        self._machine.begin("never")
        if self._races:
            self._races.begin(lambda: {0: root_of(self._model)} if self._model else {})
        gc.collect()
        if self._machine.forks and self._repertoire is self._for_generated:
            # What libraries import late would make each collection cost more than a case.
            gc.freeze()
        self._way, self._plain, self._options = self._repertoire.ways[layout["way"]], plain, options
        self._placing = placing = placing_of(layout)
        self._repertoire.compiled = self._edited = False
        opened = self._specimen

        def prepared() -> Any:
            model = opened.plain(placing["dtype"])
            for name in layout.get("before", ()):
                step = self._repertoire.step(name, self._way, None)
                model = edited(model, self._take(name, step, model))
            return model

        def place() -> None:
            if plain:
                model = prepared()
                if through := self._way.plain:
                    model = through(model, **arguments(through, self._offered(), skip=1))
                self._model = model.to(placing["device"])
                return
            blocks = blocks_of(opened.model) if layout.get("preload") else []
            offered = placing | self._offered() | {"cls": loader_of(opened.model), "blocks": blocks}
            if layout.get("relative") and opened.checkpoint:
                offered["checkpoint"] = folders.relative(opened.checkpoint)
            offered["model"] = prepared() if takes(self._way, "model") else None
            self._model = self._way.place(**arguments(self._way.place, offered))

        with chdir(self._private):
            seen = self._observe(place, look, "place", self._way.unpromised)
        planned = getattr(self._model, "hf_device_map", None) if "budgets" in placing else None
        return {"seen": seen | {"map": planned and {key: str(to) for key, to in planned.items()}}}

    def _step(self, name: str, surgery: str | None, fault: Json | None, look: Json) -> Json:
        with chdir(folders.USERS):
            step = self._repertoire.step(name, self._way, surgery)
        self._edited |= name not in (*RUNS, *READS, "remove")

        def take() -> Any:
            result = self._take(name, step, self._model)
            if self._plain and name == "save-pretrained" and (lost := not_restored(self._model, result)):
                raise Declined(f"even without offloading, its own save does not give `{lost}` back")
            if name in (*RUNS, *READS):
                return result
            self._model = edited(self._model, result)
            return None

        with chdir(self._current_folder(name, step)):
            return {"seen": self._observe(take, look, name, step.unpromised if step else None, fault)}

    def _current_folder(self, name: str, step: Step | None) -> str:
        """The user's for their own code. A model may keep a relative path, so a folder in use is not left."""
        is_own = (
            name in self._repertoire.own and step and not step.take.__module__.startswith(BUILT_IN_PACKAGE)
        )
        self._in_users_edit |= name == "surgery" or bool(is_own)
        runs_users_model = name in RUNS and self._specimen.recipe.library == specimen.FUNCTION
        in_users = self._in_users_edit or (runs_users_model and not os.listdir(self._private))
        return folders.USERS if in_users else self._private

    def _take(self, name: str, step: Step | None, model: Any) -> Any:
        if step is None:
            raise Declined(f"the adapter has no step `{name}` here")
        function, placing = step.plain if self._plain and step.plain else step.take, self._placing
        offered = {"inputs": None, "budgets": placing.get("budgets"), "device": placing["device"]}
        given = {} if name == "surgery" else arguments(function, self._offered() | offered, skip=1)
        if "inputs" in given:
            dtype = self._specimen.dtype_of_inputs(placing["dtype"])
            given["inputs"] = moved(self._specimen.inputs, placing["device"], dtype)
        if "fresh" in arguments(function, {"fresh": None}, skip=1):
            given["fresh"] = self._specimen.plain(placing["dtype"])
        # Seeding every device takes longer than a generated model's step, which draws nothing.
        with nullcontext() if self._repertoire is self._for_generated else conditions.seeded():
            return function(model, **given)

    def _gap(self, twin: str, offloaded: str) -> Json:
        return {"gap": self._outputs.gap(twin, offloaded)}

    def _offered(self) -> dict[str, Any]:
        folder = tempfile.mkdtemp(dir=f"{self._folder}/case")
        return {"adapter": self._adapter, "folder": folder, "checkpoint": self._specimen.checkpoint}

    def _observe(
        self,
        action: Callable[[], Any],
        look: Json,
        name: str,
        unpromised: str | None,
        fault: Json | None = None,
    ) -> Json:
        UNPROMISED.clear()
        watch = Watch(root_of(self._model)) if look["closely"] and name in RUNS else None
        seen: Json = {"status": {"is": "done"}}
        try:
            with self._measuring(seen, fault), watch.watching() if watch else nullcontext():
                result = action()
            seen |= {"class": type(result).__name__, "output": self._outputs.describe(result, name in RUNS)}
            del result
        except Exception as error:
            seen["status"] = self._status(error)
            seen["raised_at"] = None if self._model is None else raised_at(error, root_of(self._model))
        marks = [(unpromised, ())] if unpromised else UNPROMISED
        seen["unpromised"] = [{"reason": printable(str(why)), "clauses": list(names)} for why, names in marks]
        if self._races and not self._plain:
            seen["order"] = self._races.order()
        if watch:
            seen |= {"touch": watch.touch, "calls": watch.calls}
        if look["slots"] and (seen["status"]["is"] == "done" or seen["fired"]):
            store = (
                None if self._plain else digests.Store(self._adapter, None if self._edited else self._blame)
            )
            inside = self._repertoire is self._for_generated
            seen["slots"] = digests.slots(self._model, store, look["values"], inside)
            seen["odd_strides"] = not inside and arithmetic.has_odd_strides(root_of(self._model))
            if self._counts_memory():
                gc.collect()
                seen["live"] = self._bytes()[0]
        return seen

    @contextmanager
    def _measuring(self, seen: Json, fault: Json | None) -> Iterator[None]:
        """Around the library's work, which has the case's options and fault."""
        machine, (kind, at) = self._machine, (fault["kind"], fault["at"]) if fault else (None, 0)
        machine.reset_peaks()
        TRACE.start(at if kind == "forward" else None)
        (before, _), allocations = self._bytes(), machine.allocations()
        with ExitStack() as around:
            around.enter_context(choices.choosing(self._adapter, self._options))
            if self._races and not self._plain:
                around.enter_context(self._races.tracking())
            if self._row_by_row:
                around.enter_context(arithmetic.RowByRow())  # type: ignore[no-untyped-call]
            if kind == "forward":
                around.enter_context(conditions.failing_layers())
            elif kind and at < _NEVER:
                machine.fail_allocation(at)
            try:
                yield
            finally:
                seen["fired"] = machine.disarm() or TRACE.fired
                seen["points"] = {
                    "allocations": machine.allocations() - allocations,
                    "forwards": len(TRACE.calls),
                }
                seen["rise"] = max(self._bytes()[1] - before, 0) if self._counts_memory() else None

    def _counts_memory(self) -> bool:
        """The compiler's caches hold tensors too."""
        return self._placing["device"] != "cpu" and not self._repertoire.compiled

    def _bytes(self) -> tuple[int, int]:
        """What is live on all accelerators, and their peaks."""
        counters = self._machine.counters()[: self._machine.accelerators]
        return sum(live for live, _ in counters), sum(peak for _, peak in counters)

    def _status(self, error: Exception) -> Json:
        for each in (error, error.__cause__, error.__context__):
            if isinstance(each, self._machine.own_errors):
                return {
                    "is": "declined",
                    "reason": printable(f"the simulated devices cannot do this: {each}"),
                }
        if isinstance(error, (BadInput, Broken)):
            raise error
        status = self._blame.status(error)
        if os.strerror(errno.EROFS) in status.get("message", ""):
            status["message"] += f" ({checkpoints.GUARDED})"
        return status | {key: self._tidied(status[key]) for key in ("message", "reason") if key in status}

    def _tidied(self, text: str) -> str:
        """Our folders differ from run to run, and are gone when the text is read."""
        ours = "|".join(
            re.escape(each.lstrip("/")) for each in (self._folder, os.environ.get("TMPDIR")) if each
        )
        return printable(re.sub(rf"(\.\./)*/?({ours})(/case)?(/tmp\w{{8}})?", "<folder>", text))


def _named(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def _described(way: Way, has_blocks: bool) -> Json:
    kinds = {"device_map": "map", "budgets": "budgets", "to": "tier"}
    return {
        "name": way.name,
        "takes": next((kind for parameter, kind in kinds.items() if takes(way, parameter)), "nothing"),
        "steps": [step.name for step in way.steps],
        "needs_accelerator": way.needs_accelerator,
        "preloads": has_blocks and takes(way, "blocks"),
        "promised": way.unpromised is None,
        "loads": takes(way, "checkpoint"),
        "operations": operations_of(way),
        "before": [step.name for step in way.before],
        "options": list(way.options),
    }
