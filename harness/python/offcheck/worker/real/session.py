"""Answers the requests about real models, of which one is open at a time."""

import json
import os
from collections.abc import Collection
from contextlib import chdir, nullcontext
from functools import partial
from typing import Any

import torch

from offcheck.adapter import Adapter
from offcheck.importing import BadInput, maps
from offcheck.models import cures, functions, specimen
from offcheck.models.generated.kinds import SOURCE, design_of
from offcheck.models.recipe import Recipe, Unbuildable
from offcheck.models.repertoire import GeneratedRepertoire, Repertoire, for_generated, split, takes
from offcheck.options import chosen_in
from offcheck.wire import Json, printable
from offcheck.worker import folders
from offcheck.worker.machine import Machine, Simulated
from offcheck.worker.programs import starting
from offcheck.worker.programs.program import Program
from offcheck.worker.races import Tracker
from offcheck.worker.real import arithmetic, digests, warm
from offcheck.worker.real.observer import Observer, named, tidied
from offcheck.worker.real.outline import choices_in, outline_of
from offcheck.worker.real.placed import Placed, is_built_in
from offcheck.worker.real.planning import Planner


class Session:
    def __init__(
        self, adapter: Adapter, machine: Machine, operations: Collection[str], races: Tracker | None
    ) -> None:
        self._adapter, self._machine, self._races = adapter, machine, races
        self._repertoire = self._for_named = Repertoire(adapter, operations)
        self._for_generated = for_generated(adapter, operations)
        self._program: Program | None = None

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
            | {"built_in": is_built_in(step), "saves": step.saves, "crossed": step.crossed}
            for step in repertoire.own.values()
        ]
        loads = all(takes(way, "checkpoint") or way.unpromised for way in repertoire.ways.values())
        # A built-in adapter's steps are for its library's own models.
        is_users = not all(map(is_built_in, repertoire.own.values()))
        sample = "type:llama" if loads else "offcheck.models.sample:model" if is_users else None
        offloads, generated = bool(self._adapter.offloads), self._can_generate()
        offer = {"steps": steps, "sample": sample, "offloads": offloads, "generated": generated}
        return {"offer": offer | {"models": list(self._adapter.models)} | choices_in(repertoire)}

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
        program: Json | None,
        changed: Collection[str] = (),
    ) -> Json:
        if not self._repertoire.ways:
            raise BadInput("--model needs an adapter that has `dispatch`, `offload` or `ways`")
        for source in sources:
            specimen.check_source(source, self._repertoire.library)
        if program is not None:
            starting.check(program["run"])
        if surgery is not None:
            functions.check_surgery(surgery)
        types = specimen.types_of(self._repertoire.library, changed) if every_type else []
        return {"read": {"types": types, "map": None if map is None else maps.read(map)}}

    def _open(self, model: Json, folder: str, seconds: float) -> Json:
        self._drop_model()
        self._outputs, self._folder, self._program = digests.Outputs(), folder, None
        program = model.get("program")
        generated = self._for_generated if model["source"] == SOURCE else None
        if model["source"] == SOURCE and not generated:
            return {"unbuilt": "the adapter does not opt in to generated models"}
        if not arithmetic.is_even():
            return {"unbuilt": arithmetic.UNEVEN}
        self._repertoire = generated or self._for_named
        try:
            self._specimen = opened = self._build(model)
            if program:
                if not self._machine.forks:
                    raise BadInput(
                        "each run of a program is forked, which real GPUs do not allow: use --devices sim"
                    )
                self._program = Program(
                    program, self._adapter, self._machine, self._repertoire, opened, folder
                )
        except BadInput:
            raise
        except Exception as error:
            own = isinstance(error, Unbuildable)
            return {"unbuilt": tidied(str(error) if own else f"it cannot be built: {named(error)}", folder)}
        self._planner = opened and Planner(self._adapter, model["source"], opened)
        if self._program:
            return self._program.survey(seconds)
        return {"opened": outline_of(opened, self._repertoire, isinstance(self._machine, Simulated))}

    def _build(self, model: Json) -> Any:
        """The `Specimen`, or None for a program that brings its own model."""
        if isinstance(self._repertoire, GeneratedRepertoire):
            return specimen.designed(design_of(model, self._repertoire.kinds))
        if (program := model.get("program")) and program["run"] == model["source"]:
            return None
        loads, form = self._repertoire.loads or bool(program), chosen_in(model.get("options", ()))
        return specimen.specimen_of(self._recipe(model), f"{self._folder}/checkpoint", loads, form)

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
        way = self._repertoire.ways.get(layout["way"])
        return {"planned": self._planner and way and self._planner.plan(way, layout, full_size)}

    def _cures(self, clues: list[Json], way: str, accelerators: int) -> Json:
        if self._specimen is None or way not in self._repertoire.ways:
            return {"cures": []}
        preloads = self._repertoire.preloads and takes(self._repertoire.ways[way], "blocks")
        return {"cures": [*cures.suggested(self._specimen.model, clues, preloads, accelerators)]}

    def _restore(self) -> Json:
        self._drop_model()
        (self._program or self._specimen).write_checkpoint()
        return {"restored": {}}

    def _place(
        self,
        layout: Json,
        options: Json,
        plain: bool,
        reuse: tuple[str, bool],
        row_by_row: bool,
        cure: Json | None,
        steps: list[str],
        look: Json,
    ) -> Json:
        self._drop_model()
        if self._program:
            return self._program.start(layout, options, plain, reuse, cure, steps, look)
        generated = self._repertoire is self._for_generated
        self._placed = placed = Placed(
            self._adapter, self._repertoire, self._specimen, self._folder, layout, plain, generated, cure
        )
        self._observer = Observer(
            placed, self._adapter, self._machine, self._races, self._outputs, options, reuse, row_by_row
        )
        with chdir(placed.private), self._machine.outside_edits():
            seen = self._observer.observe(placed.place, look, "place", placed.way.unpromised)
        return {"seen": seen | {"map": placed.planned_map()}}

    def _step(self, step: str, surgery: str | None, edits: bool, fault: Json | None, look: Json) -> Json:
        if self._program:
            return self._program.step()
        placed, (name, options) = self._placed, split(step)
        found = placed.next_step(name, options, surgery)
        take, unpromised = partial(placed.take, name, options, found), found.unpromised if found else None
        with (
            chdir(placed.current_folder(name)),
            nullcontext() if edits else self._machine.outside_edits(),
        ):
            return {"seen": self._observer.observe(take, look, name, unpromised, fault)}

    def _gap(self, twin: str, offloaded: str) -> Json:
        return {"gap": self._outputs.gap(twin, offloaded)}

    def _drop_model(self) -> None:
        if hasattr(self, "_placed"):
            self._placed.model = None
