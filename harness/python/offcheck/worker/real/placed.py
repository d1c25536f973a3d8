"""One real model under one layout: placing it, and taking steps on it."""

import os
from contextlib import chdir, nullcontext
from typing import Any

import torch.distributed as dist

from offcheck.adapter import Adapter
from offcheck.contract import Checkpoint, Declined, Step
from offcheck.models import cures, saved, specimen
from offcheck.models.functions import FOR_SURGERY
from offcheck.models.repertoire import AGAIN, READS, RUNS, Repertoire, device_for, placing_of, takes
from offcheck.models.steps import arguments, blocks_of, edited, loader_of, moved, not_restored, on_device
from offcheck.wire import Broken, Json
from offcheck.worker import folders
from offcheck.worker.loading import BUILT_IN_PACKAGE
from offcheck.worker.real import conditions


class Placed:
    """The model of one case, or its twin if it is `plain`. `model` is None until it has been placed."""

    def __init__(
        self,
        adapter: Adapter,
        repertoire: Repertoire,
        opened: specimen.Specimen,
        folder: str,
        layout: Json,
        plain: bool,
        generated: bool,
        cure: Json | None,
    ) -> None:
        self._adapter, self._opened, self._layout, self._cure = adapter, opened, layout, cure
        self.repertoire, self.folder, self.plain, self.generated = repertoire, folder, plain, generated
        self.way, self.placing = repertoire.ways[layout["way"]], placing_of(layout)
        self.private = self._new_folder()
        self.model: Any = None
        self.edits: list[str] = []
        self.flaws: Json | None = None
        """Those of the checkpoint, once a step has saved one."""
        self.in_any_order = self._in_users_edit = repertoire.compiled = False

    def place(self) -> None:
        if self.plain:
            model = self._prepared()
            if through := self.way.plain:
                model = through(model, **arguments(through, self.placing | self._offered(), skip=1))
            self.model = on_device(model, self.placing["device"])
        else:
            self.model = self._offload(self._prepared() if takes(self.way, "model") else None)

    def planned_map(self) -> dict[str, str] | None:
        planned = getattr(self.model, "hf_device_map", None) if "budgets" in self.placing else None
        return planned and {key: str(to) for key, to in planned.items()}

    def next_step(self, name: str, options: Json, surgery: str | None) -> Step | None:
        """Finds the step that is about to be taken, and records it."""
        with chdir(folders.USERS):
            step = self.repertoire.step(name, self.way, surgery, options)
        needed = [each.name for each in _leading_to(step)]
        is_own = name in self.repertoire.own
        self.in_any_order = is_own and self.edits != needed
        self.edits += [name] * (name not in (*RUNS, *READS, "remove"))
        self._in_users_edit |= name == "surgery" or (is_own and step is not None and not is_built_in(step))
        return step

    def current_folder(self, name: str) -> str:
        """The user's for their own code. A model may keep a relative path, so a folder in use is not left."""
        runs_users_model = name in RUNS and self._opened.recipe.library == specimen.FUNCTION
        in_users = self._in_users_edit or (runs_users_model and not os.listdir(self.private))
        return folders.USERS if in_users else self.private

    def take(self, name: str, options: Json, step: Step | None) -> Any:
        """What a step that runs or reads the model gave. Any other step may replace the model."""
        if self.flaws is not None:
            raise Declined("an earlier step has saved the model, and used it up")
        result = self._call(name, options, step, self.model)
        if step and step.saves:
            return self._inspect(name, result)
        if AGAIN in options and not self.plain:
            result = self._offload(edited(self.model, result))
        if self.plain and name == "save-pretrained" and (lost := not_restored(self.model, result)):
            raise Declined(f"even without offloading, its own save does not give `{lost}` back")
        if name in (*RUNS, *READS):
            return result
        self.model = edited(self.model, result)
        return None

    def _inspect(self, name: str, result: Any) -> Any:
        """What a step has saved. A flaw of the twin's would only keep the model's from being judged."""
        if not isinstance(result, Checkpoint):
            raise Broken(f"the step `{name}` has `saves=True`, so it must return an `offcheck.Checkpoint`")
        # One rank has written what each of them reads.
        if dist.is_initialized():
            dist.barrier()
        opened, dtype = self._opened, self.placing["dtype"]
        given = loader_of(opened.model), dtype, opened.checkpoint, opened.inputs
        self.flaws = {} if self.plain else saved.flaws_of(result, *given)
        return saved.result_of(result)

    def _prepared(self) -> Any:
        model = self._opened.plain(self.placing["dtype"])
        for name in self._layout.get("before", ()):
            step = self.repertoire.step(name, self.way, None)
            model = edited(model, self._call(name, {}, step, model))
        return model

    def _offload(self, model: Any) -> Any:
        opened = self._opened
        blocks = blocks_of(opened.model) if self._layout.get("preload") else []
        offered = self.placing | self._offered() | {"cls": loader_of(opened.model), "blocks": blocks}
        if self._layout.get("relative") and opened.checkpoint:
            offered["checkpoint"] = folders.relative(opened.checkpoint)
        return cures.placed(self.way, offered | {"model": model}, opened.model, self._cure)

    def _call(self, name: str, options: Json, step: Step | None, model: Any) -> Any:
        if step is None:
            raise Declined(f"the adapter has no step `{name}` here")
        function, placing = step.plain if self.plain and step.plain else step.take, self.placing
        # The twin has all that it needs on its one device.
        elsewhere = placing["device"] if self.plain else device_for(options, placing["device"])
        offered = self._offered() | {"budgets": placing.get("budgets"), "device": placing["device"]}
        offered |= {"inputs": None, "fresh": None, "options": options, "elsewhere": elsewhere}
        offered |= {"lora": self._opened.recipe.lora}
        given = arguments(function, dict.fromkeys(FOR_SURGERY) if name == "surgery" else offered, skip=1)
        given = {key: offered[key] for key in given}
        if "inputs" in given:
            device = elsewhere if "inputs" in options else placing["device"]
            given["inputs"] = moved(
                self._opened.inputs, device, self._opened.dtype_of_inputs(placing["dtype"])
            )
        if "fresh" in given:
            given["fresh"] = self._opened.plain(placing["dtype"])
        # Seeding every device takes longer than a generated model's step, which draws nothing.
        with nullcontext() if self.generated else conditions.seeded():
            return function(model, **given)

    def _offered(self) -> dict[str, Any]:
        return {"adapter": self._adapter, "folder": self._new_folder(), "checkpoint": self._opened.checkpoint}

    def _new_folder(self) -> str:
        return folders.new(f"{self.folder}/case")


def is_built_in(step: Step) -> bool:
    return step.take.__module__.startswith(BUILT_IN_PACKAGE)


def _leading_to(step: Step | None) -> list[Step]:
    return [*_leading_to(step.after), step.after] if step and step.after else []
