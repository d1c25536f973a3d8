"""A program in a worker: its first run, which shows its models and steps, and the runs of a case."""

import gc
import shutil
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from offcheck.adapter import Adapter
from offcheck.models.recipe import Unbuildable
from offcheck.models.repertoire import Repertoire, placing_of
from offcheck.models.specimen import Specimen
from offcheck.wire import Json
from offcheck.worker.machine import Machine
from offcheck.worker.programs import confinement, starting
from offcheck.worker.programs.acting import Acting
from offcheck.worker.programs.caches import Caches
from offcheck.worker.programs.interception import Interception
from offcheck.worker.programs.placing import Placer
from offcheck.worker.programs.run import Run, Stopped
from offcheck.worker.programs.witness import Witness
from offcheck.worker.real import conditions
from offcheck.worker.real.observer import tidied

_NO_MODEL = "it loads no model that this backend can place"


class Program:
    """`opened` is the model that it gets as `{model}`, if any."""

    def __init__(
        self,
        program: Json,
        adapter: Adapter,
        machine: Machine,
        repertoire: Repertoire,
        opened: Specimen | None,
        folder: str,
    ) -> None:
        starting.check(program["run"])
        if not confinement.is_available():
            raise Unbuildable(confinement.UNAVAILABLE)
        if opened and (opened.checkpoint is None or opened.recipe.lora):
            raise Unbuildable("no checkpoint gives this model back, so there is no folder for {model}")
        self._program, self._adapter, self._machine, self._opened = program, adapter, machine, opened
        self._folder, self._scratch, self._preloads = folder, Path(folder, "run"), repertoire.preloads
        usable = (way for way in repertoire.ways.values() if way.for_programs and way.offloads)
        self._ways = {way.name: way for way in usable if not way.unpromised}
        self._units: list[Json] = []
        self._run: Run | None = None
        self._caches = Caches(f"{folder}/caches")
        self._add_tokenizer()
        Interception.set_up(adapter)

    def write_checkpoint(self) -> None:
        if self._opened:
            self._opened.write_checkpoint()
            self._add_tokenizer()

    def survey(self, seconds: float) -> Json:
        """Runs it with everything on one device: an accelerator, and for what fails there, the CPU."""
        answers: list[Json] = []
        try:
            for device in ["cuda:0"] * bool(self._machine.accelerators) + ["cpu"]:
                if not answers or any(_failure(it["seen"]) for it in answers if "step" in it):
                    run = self._begin(self._placer(None, {}, True, None, device), None, closely=False)
                    answers.append(run.ask(seconds))
                    while "seen" in answers[-1] and "outlines" not in answers[-1]:
                        answers.append(run.ask(seconds))
                    self._stop()
                    self._caches.keep_downloads(f"{self._folder}/downloads-{device}")
                    self.write_checkpoint()
                    if died := answers[-1].get("died"):
                        raise Stopped(f"its process ends even without offloading ({died}){run.last_words()}")
            outline = self._outline(answers, run.last_words())
        except Stopped as stopped:
            return {"unbuilt": tidied(str(stopped), self._folder)}
        finally:
            self._stop()
        self._import(answers[-1]["imports"])
        return {"opened": outline}

    def start(
        self,
        layout: Json,
        options: Json,
        plain: bool,
        reuse: tuple[str, bool],
        cure: Json | None,
        steps: list[str],
        look: Json,
    ) -> Json:
        self._machine.begin(*reuse)
        self._begin(
            self._placer(layout, options, plain, cure, placing_of(layout)["device"]), steps, look["closely"]
        )
        return self.step()

    def step(self) -> Json:
        assert self._run
        try:
            answer = self._run.ask()
        except Stopped as stopped:
            return {"unbuilt": tidied(str(stopped), self._folder)}
        died = {"is": "raised", "error": "Exit", "message": f"its process ends: {answer.get('died')}"}
        seen = answer.get("seen") or {"status": died | {"origin": None, "refusal": None}}
        status = seen["status"]
        texts = {key: tidied(status[key], self._folder) for key in ("message", "reason") if key in status}
        return {"seen": seen | {"status": status | texts}}

    def _placer(
        self, layout: Json | None, options: Json, plain: bool, cure: Json | None, device: str
    ) -> Placer:
        return Placer(
            self._adapter, self._machine, self._ways, layout, self._units, plain, options, cure, device
        )

    def _begin(self, placer: Placer, steps: list[str] | None, closely: bool) -> Run:
        self._stop()
        shutil.rmtree(self._scratch, ignore_errors=True)
        (out := self._scratch / "out").mkdir(parents=True)
        self._caches.renew()
        checkpoint = f"{self._folder}/checkpoint"
        args = [
            it.replace("{model}", checkpoint).replace("{out}", str(out))
            for it in self._program.get("args", ())
        ]

        def work(connection: Connection) -> None:
            self._caches.use()
            conditions.seed()
            acting = Acting(connection, placer, Witness(placer, out, closely), self._machine)
            Interception.handler = placer.handle
            try:
                starting.start(self._program["run"], args, steps, str(self._scratch), acting)
            except SystemExit as error:
                acting.finish(error)
            else:
                acting.finish(None)

        self._run = Run(work, self._scratch, [checkpoint, f"{self._folder}/caches"])
        return self._run

    def _stop(self) -> None:
        if self._run:
            self._run.stop()

    def _outline(self, answers: list[Json], last_words: str) -> Json:
        # Of two runs of a step, the first counts unless only the second passes.
        steps: dict[str, Json] = {}
        for each in (it for it in answers if "step" in it):
            if each["step"] not in steps or not _failure(each["seen"]):
                steps[each["step"]] = each
        failing = {name: why for name, it in steps.items() if (why := _failure(it["seen"]))}
        passing = [name for name, it in steps.items() if name not in failing and it["has_models"]]
        outlines = [it for each in answers for it in each.get("outlines", ()) if len(it["ways"]) > 1]
        if not steps or (failing and not passing):
            name, why = next(iter(failing.items()), (starting.PROGRAM, _failure(answers[-1]["seen"])))
            raise Stopped(f"{why}{last_words}" if name == starting.PROGRAM else f"{name}: {why}")
        if not (outlines and passing):
            raise Stopped(
                f"{_NO_MODEL}, with {' or '.join([*self._adapter.loaders, *self._adapter.placers])}"
            )
        largest: Json = max(outlines, key=lambda it: len(it["units"]))
        self._units = largest["units"]
        recipe = self._opened.recipe.text() if self._opened else None
        rest: dict[str, Any] = {"steps": {}, "forms": [], "unpromised": [], "simpler": {}, "obstacle": None}
        rest |= {"cpu_only": False, "preloads": self._preloads, "recipe": recipe}
        left_out = {name: tidied(why, self._folder) for name, why in failing.items()}
        if idle := len(steps) - len(failing) - len(passing):
            left_out[f"{idle} of its tests"] = "they use no model that this backend can place"
        if files := sorted({file for it in steps.values() for file in it["uncompared"]}):
            more = f" and {len(files) - 1} more" * (len(files) > 1)
            left_out[f"what it writes to {files[0]}{more}"] = "only tensors are compared"
        return largest | rest | {"run": passing, "left_out": left_out}

    def _import(self, modules: list[str]) -> None:
        """What the first run has imported, and has been seen to write nothing as it is."""
        self._caches.renew()
        self._caches.use()
        for name in modules:
            with suppress(Exception, SystemExit):
                import_module(name)
        gc.collect()
        gc.freeze()

    def _add_tokenizer(self) -> None:
        opened = self._opened
        if (
            opened
            and opened.checkpoint
            and not opened.recipe.weights
            and hasattr(opened.model, "config_class")
        ):
            from offcheck.models.transformers.tokenizer import write_tokenizer

            write_tokenizer(opened.model.config, opened.checkpoint)


def _failure(seen: Json) -> str | None:
    status, line = seen["status"], (seen.get("called_at") or {}).get("line")
    if status["is"] != "raised":
        return str(status["reason"]) if status["is"] == "declined" else None
    place = f", at {line['file']}:{line['line']}" if line else ""
    return f"it fails even without offloading{place}: {status['error']}: {status['message']}"
