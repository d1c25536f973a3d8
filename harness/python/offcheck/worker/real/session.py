"""One real model in a worker: opening it, placing it, and taking steps on it."""

import gc
import json
import tempfile
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import torch

from offcheck.adapter import Adapter
from offcheck.contract import UNPROMISED, Declined
from offcheck.importing import BadInput, maps
from offcheck.models import functions, specimen
from offcheck.models.recipe import Recipe, Unbuildable
from offcheck.models.repertoire import READS, RUNS, Repertoire, takes
from offcheck.models.steps import arguments, blocks_of, edited, moved, root_of
from offcheck.models.ways import Way, placing_of
from offcheck.wire import Broken, Json, printable
from offcheck.worker.blame import Blame
from offcheck.worker.machine import Machine
from offcheck.worker.real import digests
from offcheck.worker.real.outline import names_of, units_of
from offcheck.worker.real.watch import Watch, raised_at


class Session:
    def __init__(self, adapter: Adapter, machine: Machine, operations: Collection[str]) -> None:
        self._adapter, self._machine = adapter, machine
        self._blame = Blame(adapter, machine.own_errors)
        self._repertoire = Repertoire(adapter, operations)
        self._model: Any = None

    def answer(self, request: Json) -> Json:
        ((name, fields),) = request.items()
        try:
            with torch.no_grad():
                answer: Json = getattr(self, f"_{name}")(**fields)
            return answer
        except BadInput as error:
            return {"bad-input": printable(str(error))}

    def _offer(self) -> Json:
        own = self._repertoire.own.values()
        steps = [
            {"name": step.name, "after": step.after and step.after.name, "promised": not step.unpromised}
            for step in own
        ]
        loads = all(takes(way, "checkpoint") or way.unpromised for way in self._repertoire.ways.values())
        sample = "type:llama" if loads else "offcheck.models.sample:model"
        return {
            "offer": {"steps": steps, "sample": sample, "offloads": getattr(self._adapter, "_offloads", True)}
        }

    def _read(
        self, every_type: bool, map: str | None, surgery: str | None, sources: Collection[str] = ()
    ) -> Json:
        if not self._repertoire.ways:
            raise BadInput("--model needs an adapter that has `dispatch` or `offload`")
        for source in sources:
            specimen.check_source(source, self._repertoire.library)
        if surgery is not None:
            functions.check_surgery(surgery)
        types = specimen.library(self._repertoire.library).types() if every_type else []
        return {"read": {"types": types, "map": None if map is None else maps.read(map)}}

    def _open(self, model: Json, folder: str) -> Json:
        self._model, self._outputs, self._folder = None, digests.Outputs(), folder
        ways = self._repertoire.ways.values()
        loads = any(takes(way, "checkpoint") for way in ways)
        try:
            self._specimen = opened = specimen.specimen_of(
                self._recipe(model), f"{folder}/checkpoint" if loads else None
            )
        except BadInput:
            raise
        except Exception as error:
            own = isinstance(error, Unbuildable)
            return {"unbuilt": printable(str(error) if own else f"it cannot be built: {_named(error)}")}
        plain = opened.model
        usable = (
            way for way in ways if way.applies(plain) and (opened.checkpoint or not takes(way, "checkpoint"))
        )
        decodes = hasattr(plain, "config_class") and specimen.library("transformers").can_decode(plain)
        outline = {
            "architecture": type(plain).__name__,
            "recipe": json.dumps(asdict(opened.recipe)),
            "units": units_of(plain),
            **names_of(plain),
            "decodes": bool(decodes),
            "preloads": self._repertoire.preloads,
            "ways": [_described(way, self._repertoire.preloads and bool(blocks_of(plain))) for way in usable],
        }
        if self._machine.forks:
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

    def _place(self, layout: Json, plain: bool, look: Json) -> Json:
        self._model = None
        self._adapter.reset()
        self._machine.begin("never")
        gc.collect()
        self._way, self._plain = self._repertoire.ways[layout["way"]], plain
        self._placing = placing = placing_of(layout)
        opened = self._specimen

        def place() -> None:
            if plain:
                self._model = opened.plain(placing["dtype"]).to(placing["device"])
                return
            blocks = blocks_of(opened.model) if layout.get("preload") else []
            offered = placing | self._offered() | {"cls": type(opened.model), "blocks": blocks}
            offered["model"] = opened.plain(placing["dtype"]) if takes(self._way, "model") else None
            self._model = self._way.place(**arguments(self._way.place, offered))

        seen = self._observe(place, look, "place", self._way.unpromised)
        planned = getattr(self._model, "hf_device_map", None) if "budgets" in placing else None
        return {"seen": seen | {"map": planned and {key: str(to) for key, to in planned.items()}}}

    def _step(self, name: str, surgery: str | None, look: Json) -> Json:
        step = self._repertoire.step(name, self._way, surgery)

        def take() -> Any:
            if step is None:
                raise Declined(f"the adapter has no step `{name}` here")
            function = step.plain if self._plain and step.plain else step.take
            inputs = moved(self._specimen.inputs, self._placing["device"], self._placing["dtype"])
            offered = (
                {}
                if name == "surgery"
                else self._offered() | {"inputs": inputs, "budgets": self._placing.get("budgets")}
            )
            given = arguments(function, offered, skip=1)
            if "fresh" in arguments(function, {"fresh": None}, skip=1):
                given["fresh"] = self._specimen.plain(self._placing["dtype"])
            torch.manual_seed(1)
            result = function(self._model, **given)
            if name in (*RUNS, *READS):
                return result
            self._model = edited(self._model, result)
            return None

        return {"seen": self._observe(take, look, name, step.unpromised if step else None)}

    def _gap(self, twin: str, offloaded: str) -> Json:
        return {"gap": self._outputs.gap(twin, offloaded)}

    def _offered(self) -> dict[str, Any]:
        folder = tempfile.mkdtemp(dir=f"{self._folder}/case")
        return {"adapter": self._adapter, "folder": folder, "checkpoint": self._specimen.checkpoint}

    def _observe(self, action: Callable[[], Any], look: Json, name: str, unpromised: str | None) -> Json:
        UNPROMISED.clear()
        watch = Watch(root_of(self._model)) if look["closely"] and name in RUNS else None
        seen: Json = {"status": {"is": "done"}}
        try:
            with watch.watching() if watch else nullcontext():
                result = action()
            seen |= {"class": type(result).__name__, "output": self._outputs.describe(result, name in RUNS)}
            del result
        except Exception as error:
            seen["status"] = self._status(error)
            seen["raised_at"] = None if self._model is None else raised_at(error, root_of(self._model))
        marks = [(unpromised, ())] if unpromised else UNPROMISED
        seen["unpromised"] = [{"reason": printable(str(why)), "clauses": list(names)} for why, names in marks]
        if watch:
            seen |= {"touch": watch.touch, "calls": watch.calls}
        if look["slots"] and seen["status"]["is"] == "done":
            seen["slots"] = digests.slots(self._model, None if self._plain else self._adapter, look["values"])
            if self._placing["device"] != "cpu":
                gc.collect()
                seen["live"] = sum(live for live, _ in self._machine.counters()[: self._machine.accelerators])
        return seen

    def _status(self, error: Exception) -> Json:
        for each in (error, error.__cause__, error.__context__):
            if isinstance(each, self._machine.own_errors):
                return {
                    "is": "declined",
                    "reason": printable(f"the simulated devices cannot do this: {each}"),
                }
        if isinstance(error, (BadInput, Broken)):
            raise error
        return self._blame.status(error)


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
    }
