"""Runs a script as it is written, and turns a call of one of our functions into the calls that it makes."""

import inspect
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Any, cast

from torch import Tensor, nn

from offcheck.adapter import Adapter
from offcheck.contract import Declined
from offcheck.models import running, steps
from offcheck.scripts import syntax
from offcheck.scripts.brief import Unscriptable
from offcheck.scripts.definitions import Definitions
from offcheck.scripts.real import store, tidy
from offcheck.scripts.real.literals import by_prefix
from offcheck.scripts.recording.instrument import instrument
from offcheck.scripts.recording.listing import Listing
from offcheck.scripts.recording.spelling import LIVE, UNKNOWN, Event, Speller, is_atom
from offcheck.scripts.recording.tape import Tape

VARIABLES = (
    *("checkpoint", "folder", "original", "fresh", "reference", "model", "inputs", "other_inputs"),
    *("expected", "got", "device_map", "adapter"),
)
"""Those by which a recorded call may name a value."""
_RECORDED = (
    *("offcheck.models.adapted", "offcheck.models.loras", "offcheck.models.running", "offcheck.models.steps"),
    *("offcheck.models.transformers.running", "offcheck.models.transformers.saving", store.__name__),
)
# These only look at a model or a folder, and in loops.
_WHOLE = (steps.blocks_of, steps.dtype_of, steps.loader_of, steps.saved_in, running.arguments_for)
_LONGEST_RECORDING = 25
"""Lines. More come from a loop, and then a copy of the function says it better."""


def _is_data(value: object) -> bool:
    if type(value) is dict:
        return _is_data([*value.items()])
    if type(value) in (list, tuple, set):
        return all(map(_is_data, value))  # type: ignore[call-overload]
    return is_atom(value)


def _is_long(value: object) -> bool:
    """Such as a map that names every module. The call that made it says it better."""
    return type(value) is dict and len(value) > _LONGEST_RECORDING


class _Speller(Speller):
    longest_dict = math.inf

    def __init__(self, namespace: dict[str, Any], definitions: Definitions) -> None:
        super().__init__(namespace, definitions)
        self.named: dict[int, str] = {}
        self.places: dict[int, tuple[object, str]] | None = None
        """The modules and tensors that the variables lead to, until those may have changed."""

    def _places(self, value: object) -> Iterator[str]:
        if not isinstance(value, (nn.Module, Tensor)):
            return
        if self.places is None:
            self.places = {id(each): (each, text) for each, text in reversed([*self._parts()])}
        if id(value) in self.places:
            yield self.places[id(value)][1]

    def variables(self) -> dict[str, Any]:
        return {name: self._namespace[name] for name in VARIABLES if name in self._namespace}

    def _variable(self, value: object) -> str | None:
        return next((name for name, other in self.variables().items() if other is value), None)

    def __call__(self, value: Any) -> str:
        if id(value) in self.named:
            return self.named[id(value)]
        if isinstance(value, Enum) and isinstance(value, str):
            return repr(value.value)
        if isinstance(value, (str, PurePath)) and (path := self._path(str(value))):
            return path
        if isinstance(value, type):
            # A class may stand in for another, to keep a library from changing that one.
            value = vars(value).get("__wrapped__", value)
            kinds = (f"type({name})" for name, each in self.variables().items() if type(each) is value)
            return self._definitions.name_of(value) or next(kinds, UNKNOWN)
        if type(value) is dict and value and _is_data(value):
            # An adapter may pass on a copy of the case's map, or of the library's.
            if value == self._namespace.get("device_map"):
                return "device_map"
            for event in self.results.values():
                is_answer = event.form != "traced" and LIVE in event.text and isinstance(event.result, dict)
                if is_answer and _is_data(answer := dict(event.result)) and answer == value:  # type: ignore[call-overload]
                    return event.mark
        source = self.results.get(id(value))
        if not (source and LIVE in source.text) and (rule := self._by_module(value)):
            return rule
        if source and not self._variable(value) and type(value) in (dict, list, tuple, set):
            is_ours = source.form == "traced" or (_is_data(value) and LIVE not in source.text)
            if is_ours and not _is_long(value) and UNKNOWN not in (text := self._data(value)):
                return text
        return super().__call__(value)

    def _by_module(self, value: object) -> str | None:
        """For a dict that has an entry for each module of the model."""
        model = self._namespace.get("model")
        if type(value) is not dict or "" not in value or len(value) == 1 or not isinstance(model, nn.Module):
            return None
        if not _is_data(value) or [*value] != [name for name, _ in model.named_modules()]:
            return None
        rule = by_prefix({name: self(each) for name, each in value.items()})
        return rule and f"{{name: {rule} for name, _ in model.named_modules()}}"

    def _path(self, path: str) -> str | None:
        for name in ("checkpoint", "folder"):
            root = self._namespace.get(name)
            if root and (path == root or path.startswith(f"{root}/")):
                return name if path == root else f"{name} + {path.removeprefix(root)!r}"
        return None

    def arguments(
        self, function: Callable[..., object], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> str:
        for name in ("inputs", "other_inputs"):
            inputs = self._namespace.get(name)
            if inputs and all(key in kwargs and kwargs[key] is value for key, value in inputs.items()):
                others = {key: value for key, value in kwargs.items() if key not in inputs}
                parts = [*map(self, args), f"**{name}", super().arguments(function, (), others)]
                return ", ".join(filter(None, parts))
        return super().arguments(function, args, kwargs)


class _Tape(Tape):
    """A real model is too large to look at whole after each event. A script that misses a change fails."""

    spell: _Speller
    _watched: Sequence[object] = ()

    def _run(self, event: Event, run: Callable[[], Any], remember: bool) -> object:
        function, args = (run.func, run.args) if isinstance(run, partial) else (run, ())
        reads = function in (getattr, hasattr, isinstance, vars, type, id)
        self._watched = () if reads or event.kept else (getattr(function, "__self__", None), *args)
        self._state = self._look()
        try:
            return super()._run(event, run, remember or event.text.startswith("torch."))
        finally:
            self._watched = ()
            if event.kept and not (function is cast(object, setattr) and type(args[-1]) is bool):
                self.spell.places = None

    def _trace(self, event: Event, run: Callable[[], object]) -> None:
        super()._trace(event, run)
        if _is_long(event.result):
            self.spell.results.setdefault(id(event.result), event)

    def _notice_unseen(self) -> None:
        pass

    def _roots(self) -> Iterable[object]:
        return self._watched


@dataclass(eq=False)
class Recorded:
    events: list[Event]
    result: Any = None
    error: Exception | None = None
    into: str = ""
    written: Callable[[str], list[str]] | None = None
    """Given `into`, the statements that do the same as the events, and that a script has in their place."""

    def must_work(self) -> "Recorded":
        if self.error:
            raise Unscriptable(f"a step that should work raises {self.error!r}") from self.error
        return self


class Recorder:
    def __init__(self, adapter: Adapter, definitions: Definitions) -> None:
        self.namespace: dict[str, Any] = {"adapter": adapter}
        self.lines: list[str | Recorded] = []
        self._definitions, self._speller = definitions, _Speller(self.namespace, definitions)
        self._tape = _Tape(self._speller)
        self._recorded: list[Recorded] = []

    def trace(self) -> None:
        """Until then, a script holds copies of our functions in place of the calls that they make."""
        self._tape.traced = instrument(self.namespace["adapter"], self._tape, _RECORDED, _WHOLE)

    @property
    def traces(self) -> bool:
        return bool(self._tape.traced)

    def part(self) -> list[str | Recorded]:
        """Starts a part of the script, which uses only the variables of those before it."""
        self.lines = []
        self._tape.spell.results.clear()
        return self.lines

    def run(self, *lines: str) -> None:
        self.lines += lines
        self.namespace |= self._definitions.values()
        exec("\n".join(lines), self.namespace)

    def call(self, function: Any, *args: Any, fatal: bool = False, **kwargs: Any) -> Recorded:
        """A `fatal` call crashes, so the library is called in it as little as may be."""
        tape = self._tape
        tape.dry, tape.returned, self._speller.places = fatal, None, None
        with tape.recording() as events:
            recorded = Recorded(events)
            if fatal and getattr(inspect.unwrap(function), "__code__", None) not in tape.traced:
                tape.note(f"{tape.spell(function)}({tape.spell.arguments(function, args, kwargs)})")
            else:
                try:
                    recorded.result = tape.function(function, "returned")(*args, **kwargs)
                except Declined as error:
                    raise Unscriptable(f"the adapter declines: {error}") from error
                except Exception as error:
                    recorded.error = error
        last = tape.returned or events[0]
        if raised := recorded.error:
            last = tape.raised.get(raised) or tape.raised.get(raised.__context__ or raised) or events[0]
            for event in tape.events[last.number + 1 :]:
                event.kept = False
        if recorded.error or not last.text.startswith(tuple(f"{each.__name__}(" for each in _WHOLE)):
            last.kept, last.member = True, None
        self.lines.append(recorded)
        self._recorded.append(recorded)
        return recorded

    def assign(self, name: str, recorded: Recorded) -> None:
        """Binds the result of the last call."""
        if recorded.result is self.namespace.get(name):
            return
        call, source = recorded.events[0], self._tape.returned
        with self._tape.recording() as events:
            text = source.mark if source and source.form != "traced" else self._speller(recorded.result)
            # A tape has a number or a name as a constant, which a mended library could not change.
            is_whole = UNKNOWN in text or _is_data(recorded.result)
            self._tape.note(f"{name} = {call.mark if is_whole else text}", kept=True)
        recorded.events += events
        recorded.into, self.namespace[name] = name, recorded.result

    def function(self, expression: str) -> Any:
        """The function that an expression gives. Calls of it are then written that way."""
        function = eval(expression, self.namespace | self._definitions.values())
        self._speller.named[id(function)] = expression
        return function

    def statements(self, members: Collection[str]) -> dict[Recorded, list[str]]:
        printed = {}
        for recorded in self._recorded:
            if recorded.written:
                printed[recorded] = recorded.written(recorded.into)
                continue
            try:
                lines = self._listed(recorded.events, members)
            except Unscriptable:
                lines = None
            if lines is None or len(lines) > _LONGEST_RECORDING:
                call = recorded.events[0]
                text = f"{recorded.into} = {call.text}" if recorded.into else call.text
                lines = self._listed([Event(call.number, text, kept=True)], members)
            printed[recorded] = tidy.without_alias(syntax.statements(lines))
        return printed

    def _listed(self, events: list[Event], members: Collection[str]) -> list[str]:
        listing = Listing(self._tape.events, self._definitions, members)
        lines = listing.statements([(events, "")])[0]
        self._definitions.forget_variables(Event)
        return lines
