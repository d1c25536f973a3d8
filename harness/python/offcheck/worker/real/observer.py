"""What is seen of a placed model: how an action ended, what it gave, and what it left."""

import errno
import gc
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from offcheck.adapter import Adapter
from offcheck.contract import UNPROMISED
from offcheck.importing import BadInput
from offcheck.models import checkpoints
from offcheck.models.repertoire import RUNS
from offcheck.models.steps import root_of, tensors_in
from offcheck.networks.trace import TRACE
from offcheck.wire import Broken, Json, printable
from offcheck.worker import choices
from offcheck.worker.blame import Blame
from offcheck.worker.machine import Machine
from offcheck.worker.races import Tracker
from offcheck.worker.real import arithmetic, conditions, digests
from offcheck.worker.real.handling import Handling, called_at
from offcheck.worker.real.placed import Placed
from offcheck.worker.real.watch import Watch, raised_at

_NEVER = 2**64 - 1
"""The point of a fault in a step whose points are only to be counted."""


class Observer:
    """Making one starts a case: the adapter, the machine and the search for races begin afresh."""

    def __init__(
        self,
        placed: Placed,
        adapter: Adapter,
        machine: Machine,
        races: Tracker | None,
        outputs: digests.Outputs,
        options: Json,
        reuse: tuple[str, bool],
        row_by_row: bool,
    ) -> None:
        self._placed, self._adapter, self._machine, self._races = placed, adapter, machine, races
        self._outputs, self._options, self._row_by_row = outputs, options, row_by_row
        self._blame = Blame(adapter, machine.own_errors)
        adapter.reset()
        machine.begin(*reuse)
        if races:
            races.begin(lambda: {0: root_of(placed.model)} if placed.model else {})
        gc.collect()
        self._live = self._bytes()[0]
        if machine.forks:
            # What libraries import late would make each collection cost more than a case.
            gc.freeze()

    def observe(
        self,
        action: Callable[[], Any],
        look: Json,
        name: str,
        unpromised: str | None,
        fault: Json | None = None,
    ) -> Json:
        UNPROMISED.clear()
        watch = Watch(root_of(self._placed.model)) if look["closely"] and name in RUNS else None
        is_users = look["closely"] and name == "surgery"
        handling = Handling(lambda: {"": root_of(self._placed.model)}) if is_users else None
        seen: Json = {"status": {"is": "done"}}
        try:
            with (
                self._measuring(seen, fault, name != "place"),
                looking.watching() if (looking := watch or handling) else nullcontext(),
            ):
                result = action()
            seen |= {"class": type(result).__name__, "output": self._outputs.describe(result, name in RUNS)}
            seen["on_accelerator"] = any(each.is_cuda for _, each in tensors_in(result))
            del result
        except Exception as error:
            seen["called_at"] = called_at(error) if handling else None
            seen["status"] = self._status(error)
            seen["raised_at"] = (
                None if self._placed.model is None else raised_at(error, root_of(self._placed.model))
            )
        marks = [(unpromised, ())] if unpromised else UNPROMISED
        seen["unpromised"] = [{"reason": printable(str(why)), "clauses": list(names)} for why, names in marks]
        if self._races and not self._placed.plain:
            seen["order"] = self._races.order()
        seen |= handling.seen() if handling else {}
        if watch:
            seen |= {"touch": watch.touch, "calls": watch.calls}
        if self._placed.flaws is not None:
            seen["flaws"] = self._placed.flaws
        elif look["slots"] and (seen["status"]["is"] == "done" or seen["fired"]):
            seen |= self._at_rest(look["values"])
        return seen

    def _at_rest(self, values: bool) -> Json:
        """Every tensor of the model, and the memory that is live."""
        placed = self._placed
        seen: Json = {}
        store = None if placed.plain else digests.Store(self._adapter, None if placed.edits else self._blame)
        seen["slots"] = digests.slots(placed.model, store, values, placed.generated)
        if placed.plain and not placed.generated:
            seen["odd_strides"] = arithmetic.has_odd_strides(root_of(placed.model))
        if self._counts_memory():
            if self._bytes()[0] != self._live:
                gc.collect()
            seen["live"] = self._live = self._bytes()[0]
        return seen

    @contextmanager
    def _measuring(self, seen: Json, fault: Json | None, computes: bool) -> Iterator[None]:
        """Around the library's work, which has the case's options and fault."""
        machine, (kind, at) = self._machine, (fault["kind"], fault["at"]) if fault else (None, 0)
        machine.reset_peaks()
        TRACE.start(at if kind == "forward" else None)
        (before, _), allocations = self._bytes(), machine.allocations()
        with ExitStack() as around:
            around.enter_context(choices.choosing(self._adapter, self._options))
            if self._races and not self._placed.plain:
                around.enter_context(self._races.tracking())
            alike = None
            if computes and machine.rounds_otherwise and self._counts_memory():
                around.enter_context(alike := arithmetic.OnAccelerator(self._placed.placing["device"]))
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
                machine.wait()
                seen["points"] = {
                    "allocations": machine.allocations() - allocations,
                    "forwards": len(TRACE.calls),
                }
                counts = self._counts_memory() and not (alike and alike.used)
                seen["rise"] = max(self._bytes()[1] - before, 0) if counts else None

    def _counts_memory(self) -> bool:
        """The compiler's caches hold tensors too."""
        return self._placed.placing["device"] != "cpu" and not self._placed.repertoire.compiled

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
        if self._placed.plain and self._placed.in_any_order:
            # Its author need not have thought of this order.
            return {"is": "declined", "reason": tidied(named(error), self._placed.folder)}
        status = self._blame.status(error)
        if os.strerror(errno.EROFS) in status.get("message", ""):
            status["message"] += f" ({checkpoints.GUARDED})"
        return status | {
            key: tidied(status[key], self._placed.folder) for key in ("message", "reason") if key in status
        }


def tidied(text: str, folder: str) -> str:
    """Our folders differ from run to run, and are gone when the text is read."""
    ours = "|".join(re.escape(each.lstrip("/")) for each in (folder, os.environ.get("TMPDIR")) if each)
    return printable(re.sub(rf"(\.\./)*/?({ours})(/case)?(/tmp\w{{8}})?", "<folder>", text))


def named(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
