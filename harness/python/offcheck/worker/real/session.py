"""One real model in a worker: opening it, placing it, and taking steps on it."""

import errno
import gc
import json
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, chdir, contextmanager, nullcontext
from typing import Any

import torch

from offcheck.adapter import Adapter
from offcheck.contract import UNPROMISED, Declined, Step
from offcheck.importing import BadInput, maps
from offcheck.models import checkpoints, functions, specimen
from offcheck.models.functions import FOR_SURGERY
from offcheck.models.generated.kinds import SOURCE, design_of
from offcheck.models.recipe import Recipe, Unbuildable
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
from offcheck.models.steps import (
    arguments,
    blocks_of,
    edited,
    loader_of,
    moved,
    not_restored,
    on_device,
    root_of,
    tensors_in,
)
from offcheck.networks.trace import TRACE
from offcheck.options import chosen_in
from offcheck.wire import Broken, Json, printable
from offcheck.worker import choices, folders
from offcheck.worker.blame import Blame
from offcheck.worker.loading import BUILT_IN_PACKAGE
from offcheck.worker.machine import Machine, Simulated
from offcheck.worker.races import Tracker
from offcheck.worker.real import arithmetic, conditions, digests, warm
from offcheck.worker.real.outline import choices_in, outline_of
from offcheck.worker.real.planning import Planner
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
            with (
                torch.no_grad(),
                chdir(folders.USERS if name in ("read", "open", "plan", "restore") else os.curdir),
            ):
                answer: Json = getattr(self, f"_{name}")(**fields)
            return answer
        except BadInput as error:
            return {"bad-input": printable(str(error))}

    def _can_generate(self) -> bool:
        ways = self._for_generated.ways.values() if self._for_generated else ()
        return any(self._machine.accelerators or not way.needs_accelerator for way in ways)

    def _offer(self) -> Json:
        repertoire = self._for_named
        steps = [
            {"name": step.name, "after": step.after and step.after.name, "promised": not step.unpromised}
            | {"built_in": _is_built_in(step)}
            for step in repertoire.own.values()
        ]
        loads = all(takes(way, "checkpoint") or way.unpromised for way in repertoire.ways.values())
        # A built-in adapter's steps are for its library's own models.
        is_users = not all(map(_is_built_in, repertoire.own.values()))
        sample = "type:llama" if loads else "offcheck.models.sample:model" if is_users else None
        offloads, generated = bool(self._adapter.offloads), self._can_generate()
        offer = {"steps": steps, "sample": sample, "offloads": offloads, "generated": generated}
        return {"offer": offer | choices_in(repertoire)}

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
        loads, form = self._repertoire.loads, chosen_in(model.get("options", ()))
        try:
            self._specimen = opened = (
                specimen.designed(design_of(model, generated.kinds))
                if generated
                else specimen.specimen_of(self._recipe(model), f"{folder}/checkpoint", loads, form)
            )
        except BadInput:
            raise
        except Exception as error:
            own = isinstance(error, Unbuildable)
            return {"unbuilt": self._tidied(str(error) if own else f"it cannot be built: {_named(error)}")}
        self._planner = Planner(self._adapter, model["source"], opened)
        outline = outline_of(opened, self._repertoire, isinstance(self._machine, Simulated))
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

    def _plan(self, layout: Json, full_size: bool) -> Json:
        return {"planned": self._planner.plan(self._repertoire.ways[layout["way"]], layout, full_size)}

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
        self._live = self._bytes()[0]
        if self._machine.forks:
            # What libraries import late would make each collection cost more than a case.
            gc.freeze()
        self._way, self._plain, self._options = self._repertoire.ways[layout["way"]], plain, options
        self._layout, self._placing = layout, (placing := placing_of(layout))
        self._repertoire.compiled = self._in_any_order = False
        self._edits: list[str] = []
        opened = self._specimen

        def prepared() -> Any:
            model = opened.plain(placing["dtype"])
            for name in layout.get("before", ()):
                step = self._repertoire.step(name, self._way, None)
                model = edited(model, self._take(name, {}, step, model))
            return model

        def place() -> None:
            if plain:
                model = prepared()
                if through := self._way.plain:
                    model = through(model, **arguments(through, self._offered(), skip=1))
                self._model = on_device(model, placing["device"])
            else:
                self._model = self._offload(prepared() if takes(self._way, "model") else None)

        with chdir(self._private):
            seen = self._observe(place, look, "place", self._way.unpromised)
        planned = getattr(self._model, "hf_device_map", None) if "budgets" in placing else None
        return {"seen": seen | {"map": planned and {key: str(to) for key, to in planned.items()}}}

    def _offload(self, model: Any) -> Any:
        opened = self._specimen
        blocks = blocks_of(opened.model) if self._layout.get("preload") else []
        offered = self._placing | self._offered() | {"cls": loader_of(opened.model), "blocks": blocks}
        if self._layout.get("relative") and opened.checkpoint:
            offered["checkpoint"] = folders.relative(opened.checkpoint)
        return self._way.place(**arguments(self._way.place, offered | {"model": model}))

    def _step(self, step: str, surgery: str | None, fault: Json | None, look: Json) -> Json:
        name, options = split(step)
        with chdir(folders.USERS):
            found = self._repertoire.step(name, self._way, surgery, options)
        needed = [each.name for each in _leading_to(found)]
        self._in_any_order = name in self._repertoire.own and self._edits != needed
        self._edits += [name] * (name not in (*RUNS, *READS, "remove"))

        def take() -> Any:
            result = self._take(name, options, found, self._model)
            if AGAIN in options and not self._plain:
                result = self._offload(edited(self._model, result))
            if self._plain and name == "save-pretrained" and (lost := not_restored(self._model, result)):
                raise Declined(f"even without offloading, its own save does not give `{lost}` back")
            if name in (*RUNS, *READS):
                return result
            self._model = edited(self._model, result)
            return None

        with chdir(self._current_folder(name, found)):
            return {"seen": self._observe(take, look, name, found.unpromised if found else None, fault)}

    def _current_folder(self, name: str, step: Step | None) -> str:
        """The user's for their own code. A model may keep a relative path, so a folder in use is not left."""
        is_own = name in self._repertoire.own and step is not None and not _is_built_in(step)
        self._in_users_edit |= name == "surgery" or is_own
        runs_users_model = name in RUNS and self._specimen.recipe.library == specimen.FUNCTION
        in_users = self._in_users_edit or (runs_users_model and not os.listdir(self._private))
        return folders.USERS if in_users else self._private

    def _take(self, name: str, options: Json, step: Step | None, model: Any) -> Any:
        if step is None:
            raise Declined(f"the adapter has no step `{name}` here")
        function, placing = step.plain if self._plain and step.plain else step.take, self._placing
        # The twin has all that it needs on its one device.
        elsewhere = placing["device"] if self._plain else device_for(options, placing["device"])
        offered = self._offered() | {"budgets": placing.get("budgets"), "device": placing["device"]}
        offered |= {"inputs": None, "fresh": None, "options": options, "elsewhere": elsewhere}
        offered |= {"lora": self._specimen.recipe.lora}
        given = arguments(function, dict.fromkeys(FOR_SURGERY) if name == "surgery" else offered, skip=1)
        given = {key: offered[key] for key in given}
        if "inputs" in given:
            device = elsewhere if "inputs" in options else placing["device"]
            given["inputs"] = moved(
                self._specimen.inputs, device, self._specimen.dtype_of_inputs(placing["dtype"])
            )
        if "fresh" in given:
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
            seen["on_accelerator"] = any(each.is_cuda for _, each in tensors_in(result))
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
                None if self._plain else digests.Store(self._adapter, None if self._edits else self._blame)
            )
            inside = self._repertoire is self._for_generated
            seen["slots"] = digests.slots(self._model, store, look["values"], inside)
            if self._plain and not inside:
                seen["odd_strides"] = arithmetic.has_odd_strides(root_of(self._model))
            if self._counts_memory():
                if self._bytes()[0] != self._live:
                    gc.collect()
                seen["live"] = self._live = self._bytes()[0]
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
        if self._plain and self._in_any_order:
            # Its author need not have thought of this order.
            return {"is": "declined", "reason": self._tidied(_named(error))}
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


def _is_built_in(step: Step) -> bool:
    return step.take.__module__.startswith(BUILT_IN_PACKAGE)


def _leading_to(step: Step | None) -> list[Step]:
    return [*_leading_to(step.after), step.after] if step and step.after else []
