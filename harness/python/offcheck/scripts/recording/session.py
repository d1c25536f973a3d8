"""Runs the steps of a script on the real adapter, and records each call of it."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from offcheck.adapter import Adapter
from offcheck.contract import Declined, Layout
from offcheck.scripts.brief import Unscriptable
from offcheck.scripts.definitions import GIVEN, Definitions
from offcheck.scripts.recording.instrument import instrument
from offcheck.scripts.recording.listing import Listing
from offcheck.scripts.recording.spelling import Event, Speller
from offcheck.scripts.recording.tape import Tape
from offcheck.scripts.steps import Call, Expectation, Written
from offcheck.scripts.syntax import used_names
from offcheck.worker.choices import choosing


class Session:
    def __init__(self, adapter: Adapter, definitions: Definitions, start: str) -> None:
        """`start` is the script up to its first step."""
        self._adapter, self._definitions = adapter, definitions
        self._namespace: dict[str, Any] = {**GIVEN, "Layout": Layout, "adapter": adapter}
        self._tape = Tape(Speller(self._namespace, definitions))
        self._tape.traced = instrument(adapter, self._tape)
        self._recorded: dict[Call, list[Event]] = {}
        exec(start, self._namespace)

    def take(self, step: Written, last: bool, fatal: bool) -> None:
        """A `fatal` step crashes or hangs, so the library is called in it as little as may be."""
        if dist.is_initialized():
            dist.barrier()
        exec("\n".join(line for line in step.before if not isinstance(line, Expectation)), self._namespace)
        self._tape.dry = fatal
        if isinstance(step.action, Call):
            with choosing(self._adapter, step.options):
                self._record(step.action, may_raise=last or step.refused)
        elif not last:
            with self._tape.recording() as events:
                exec("\n".join(step.action), self._namespace)
            # Leaving a scope runs the rest of the adapter's generator, if it wrote one.
            if any(event.kept and event.text[0] != "\1" and not event.member for event in events):
                raise Unscriptable("the adapter does work of its own as a scope ends")

    def _record(self, call: Call, may_raise: bool) -> None:
        tape, arguments = self._tape, eval(f"[{', '.join(call.arguments)}]", self._namespace)
        with tape.recording() as self._recorded[call]:
            try:
                result = tape.method(self._adapter, call.method, "returned")(*arguments)
                if call.opens:
                    self._namespace[call.opens].enter_context(tape.entering(result))
            except Exception as error:
                if isinstance(error, Declined) or not may_raise:
                    raise Unscriptable(f"with ordinary modules, the adapter raises {error!r}") from error
                with suppress(KeyError):
                    (tape.raised.get(error) or tape.raised[error.__context__ or error]).kept = True
                return
            if not call.into or (call.optional and result is None):
                return
            source = tape.returned
            if source is None or source.form == "traced":
                source = tape.spell.results.get(id(result), source)
            if result is not self._namespace.get(call.into) or (source and source.kept):
                tape.note(f"{call.into} = {source.mark if source else tape.spell(result)}", kept=True)
        if not tape.dry:
            exec(f"{call.into} = result", self._namespace | {"result": result}, self._namespace)

    def reads_alike(self, from_store: str, plainly: str) -> bool:
        """Whether reading an offloaded tensor as an attribute gives what its store has."""
        with suppress(Exception):
            in_store = eval(from_store.replace("value_of", "rests_on", 1), self._namespace) in ("cpu", "disk")
            try:
                return in_store and bool(eval(f"same({plainly}, {from_store})", self._namespace))
            except (KeyError, FileNotFoundError):
                return in_store and dist.is_initialized() and eval(from_store, self._namespace) is None
        return False

    def statements(self, members: Collection[str]) -> dict[Call, list[str]]:
        listing = Listing(self._tape.events, self._definitions, members)
        printed = listing.statements([(events, call.opens) for call, events in self._recorded.items()])
        for call, lines in zip(self._recorded, printed, strict=True):
            if "device_map" in call.arguments and "device_map" not in used_names("\n".join(lines)):
                raise Unscriptable("the recording would hold a copy of the map that the library made")
        return dict(zip(self._recorded, printed, strict=True))
