"""The requests of a case, carried out on one adapter."""

import gc
import os
from contextlib import nullcontext
from pathlib import Path

from torch import nn

from offcheck.adapter import Adapter
from offcheck.contract import UNPROMISED
from offcheck.networks.trace import TRACE
from offcheck.networks.values import UnusableResult, encode
from offcheck.promises import UNUSUAL
from offcheck.wire import BRIEF, Broken, Json, printable
from offcheck.worker import answers, choices
from offcheck.worker.actions import Action
from offcheck.worker.blame import Blame
from offcheck.worker.case import Case
from offcheck.worker.change.compare import compare
from offcheck.worker.change.watch import ChangeWatch
from offcheck.worker.coverage.scope import Scope
from offcheck.worker.coverage.summary import summarise
from offcheck.worker.declaration import clauses_named
from offcheck.worker.lines import Tracer
from offcheck.worker.look import snapshot
from offcheck.worker.machine import Counters, Machine, Simulated
from offcheck.worker.races import Tracker
from offcheck.worker.ranks import sharing
from offcheck.worker.real import warm
from offcheck.worker.real.session import Session

_FEW_OBJECTS = 1000
Following = tuple[bool, str | None]
"""Whether all lines of the library are traced, and the file of the changed statements that are."""


class Backend:
    def __init__(self, adapter: Adapter, machine: Machine, declaration: Json) -> None:
        operations, listed = declaration["operations"], (*declaration["claims"], *declaration["advisories"])
        self._adapter = adapter
        self._machine = machine
        self._operations = frozenset(operations)
        self._blame = Blame(adapter, machine.own_errors)
        self._case = Case()
        self._dirty = False
        self._options = declaration["options"]
        self._brief = BRIEF in os.environ
        self._looked: list[Json] | None = None
        self._traffic: dict[str, int] = {}
        tracks = isinstance(machine, Simulated) and any(name.startswith("no-race") for name in listed)
        self._races = Tracker(adapter) if tracks else None
        self.tracer = Tracer(adapter)
        self._watch = ChangeWatch(adapter)
        self._real = Session(adapter, machine, operations, self._races)
        self.locator: sharing.Locator | None = None
        """Only a rank has one."""

    def following(self) -> Following:
        return self.tracer.is_on, self._watch.file

    def follow(self, following: Following) -> None:
        """Has a rank trace what the worker does."""
        tracing, file = following
        if tracing != self.tracer.is_on:
            self.tracer.switch(tracing)
        if not file:
            self._watch.stop()
        elif file != self._watch.file:
            self._watch.start(file)

    def root(self, number: int) -> nn.Module:
        return self._case.model(number).root

    def about_adapter(self, request: Json) -> Json:
        """Returns the whole reply."""
        if "traffic" in request:
            return {"adapter": {"traffic": self._traffic or None}}
        if "coverage" in request:
            return {"adapter": {"coverage": summarise(Scope(self._adapter), request["coverage"])}}
        if "compare" in request:
            return {"adapter": {"edits": compare(self._adapter, request["compare"])}}
        if "watched" in request:
            return {"adapter": {"watched": self._watch.stop()}}
        self._watch.start(**request["watch"])
        return {"ready": {}}

    def about_real_model(self, request: Json) -> Json:
        with self._watch.tracing():
            return self._real.answer(request)

    def refresh(self) -> None:
        """Returns unless a process that has imported more can serve the next fork."""
        if warm.is_fork():
            warm.hand_over()

    def begin(self, reuse: str) -> None:
        self._clear()
        self._looked = None
        self._machine.begin(reuse)
        if self._races:
            self._races.begin(lambda: {number: model.root for number, model in self._case.models.items()})

    def end(self) -> Json | None:
        self._machine.reset_peaks()
        self._clear()
        counters = self._machine.counters()
        return self._machine.memory(counters, counters)

    def _clear(self) -> None:
        if not self._dirty:
            return
        self._dirty = False
        self._case.drop_all()
        try:
            self._adapter.reset()
        except Exception as error:
            raise self._blame.adapter_error(error) from None
        gc.collect()
        # What outlives a case is late imports and caches, which every later collection would walk again.
        if len(gc.get_objects()) > _FEW_OBJECTS:
            gc.freeze()

    def act(self, model: int, action: Json, fault: Json | None, chosen: Json) -> Json:
        """Returns the protocol's `Outcome`."""
        if action["op"] not in self._operations:
            raise Broken(f"the adapter does not offer `{action['op']}`")
        if chosen and (reason := choices.lacking(self._options, action["op"], chosen)):
            return {"status": {"is": "declined", "reason": printable(reason)}}
        self._dirty = True
        UNPROMISED.clear()
        UNUSUAL.clear()
        self._machine.reset_peaks()
        before = self._live()
        with choices.choosing(self._adapter, chosen):
            outcome, during = self._measure(Action(self._adapter, self._case, model, action), fault)
        # A collection costs a millisecond, and a forward that left no more bytes needs none.
        if during and (action["op"] != "forward" or self._live() != before):
            # The arguments, the result and any exception went with that frame, but for cycles.
            gc.collect()
        outcome["memory"] = self._machine.memory(during, self._machine.counters())
        if any("bounded-memory.moved" in names for _, names in UNPROMISED):
            self._traffic = {}
        for reason, names in dict.fromkeys(UNPROMISED):
            mark = {"reason": printable(str(reason)), "clauses": clauses_named(self._adapter, names)}
            outcome.setdefault("unpromised", []).append(mark)
        for reason, error in UNUSUAL[:1]:
            outcome["unusual"] = printable(reason), self._blame.status(error)
        if self._races:
            outcome["order"] = self._races.order()
        return outcome

    def _live(self) -> list[int]:
        return [live for live, _ in self._machine.counters()]

    def _measure(self, action: Action, fault: Json | None) -> tuple[Json, Counters]:
        machine = self._machine
        prepared = action.prepare()
        kind, at = (fault["kind"], fault["at"]) if fault else (None, 0)
        TRACE.start(at if kind == "forward" else None)
        allocations, traffic = machine.allocations(), machine.traffic()
        if kind == "out-of-memory":
            machine.fail_allocation(at)
        status, result, answer = {"is": "done"}, None, None
        try:
            with self._races.tracking() if self._races else nullcontext(), self._watch.tracing():
                result = prepared.run()
        except Exception as error:
            status = self._blame.status(error)
        finally:
            fired = machine.disarm() or TRACE.fired
            machine.wait()
        # Before the answer is read, since that allocates too.
        points = {"allocations": machine.allocations() - allocations, "forwards": len(TRACE.calls)}
        during = machine.counters()
        self._traffic = {name: total - traffic[name] for name, total in machine.traffic().items()}
        if status["is"] == "done":
            try:
                answer = prepared.finish(result)
            except UnusableResult as error:
                status = self._blame.status(error)
        outcome = {"status": status, "answer": answer, "trace": TRACE.to_wire()}
        return {**outcome, "points": points, "fired": fired}, during

    def look(self, values: bool) -> Json:
        """Returns the whole reply."""
        earlier, self._looked = self._looked, self.snapshots(values)
        return {"unchanged": {}} if self._brief and self._looked == earlier else {"looked": self._looked}

    def snapshots(self, values: bool) -> list[Json]:
        try:
            models = sorted(self._case.models.items())
            return [snapshot(it.root, self._adapter, self._blame, values, self.locator) for _, it in models]
        except Broken:
            raise
        except Exception as error:
            raise self._blame.adapter_error(error) from None

    def reopen(self, folder: str) -> Json:
        if type(self._adapter).reopen is Adapter.reopen:
            return {"Err": f"this backend has no durable store to open in {folder}"}
        self._dirty = True
        try:
            found = answers.tensors(self._adapter, "reopen", self._adapter.reopen(Path(folder)))
            return {"Ok": {name: encode(value) for name, value in found.items()}}
        except Exception as error:
            return {"Err": self._blame.failed_read(error)}
