"""What instrumented code calls. It does as it is asked, and notes that as an event."""

import inspect
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from types import CodeType, ModuleType
from typing import Any

import torch
from torch import nn

from offcheck import promises
from offcheck.scripts.recording.spelling import LIVE, RESULT, UNKNOWN, Event, Speller, is_atom

# A call into any other package is a call into the library, and is always kept.
_NOT_THE_LIBRARY = {"", "torch", "numpy", "safetensors", "offcheck", *sys.stdlib_module_names}


class Tape:
    def __init__(self, spell: Speller) -> None:
        self.spell = spell
        self.traced: set[CodeType] = set()
        self.events: list[Event] = []
        self.dry = False
        """Whether to note the library's calls without making them, where nothing needs their result."""
        self.returned: Event | None = None
        """The call whose result the last `return` passed on."""
        self.raised: dict[BaseException, Event] = {}
        self._open: list[Event] = []
        """The events that the next one is inside. Empty while the library runs."""
        self._state: object = None

    @contextmanager
    def recording(self) -> Iterator[list[Event]]:
        """Gives the list that receives the events of one step."""
        self._open, self._state = [Event(-1, "")], self._look()
        try:
            yield self._open[0].inner
        finally:
            self._notice_unseen()
            self._open = []

    def note(self, text: str, kept: bool = False) -> Event:
        event = Event(len(self.events), text, kept=kept)
        self.events.append(event)
        self._open[-1].inner.append(event)
        return event

    def function(self, function: Any, usage: str) -> Any:
        return partial(self._call, function, None, "", usage) if self._open else function

    def method(self, receiver: object, name: str, usage: str) -> Any:
        function = getattr(receiver, name)
        if isinstance(receiver, ModuleType) or not self._open:
            return self.function(function, usage)
        return partial(self._call, function, receiver, name, usage)

    def on(self, target: object) -> Any:
        """Stands in for the target of one lookup, assignment or deletion."""
        if not self._open or isinstance(target, ModuleType) or self.spell.is_literal(target):
            return target

        def access(function: Callable[..., object], form: str) -> Callable[..., object]:
            def run(_: object, key: Any, *value: object) -> object:
                words = [
                    self.spell(target),
                    self.spell.index(key) if "[" in form else key,
                    *map(self.spell, value),
                ]
                event = self.note(form.format(*words), kept=" " in form)
                event.member = self._member(words[0], key)
                return self._run(event, partial(function, target, key, *value), remember=True)

            return run

        methods = {
            "__getattribute__": access(getattr, "{}.{}"),
            "__setattr__": access(setattr, "{}.{} = {}"),
            "__delattr__": access(delattr, "del {}.{}"),
            "__getitem__": access(operator.getitem, "{}[{}]"),
            "__setitem__": access(operator.setitem, "{}[{}] = {}"),
            "__delitem__": access(operator.delitem, "del {}[{}]"),
        }
        return type("Target", (), methods)()

    @contextmanager
    def entering(self, context: AbstractContextManager[object]) -> Iterator[object]:
        source = self.spell.results.get(id(context))
        # An empty context from the library may be its bug, and a mended library returns another.
        kept = source is not None and source.kept
        if not self._open or (isinstance(context, nullcontext) and not kept) or self._is_traced(context):
            with context as value:
                yield value
            return
        event = self.note(self.spell(context), kept=kept)
        event.form = "open"
        value = self._run(event, context.__enter__, remember=True)
        self._open.append(event)
        try:
            yield value
        except BaseException as error:
            if not self._leave(event, partial(context.__exit__, type(error), error, error.__traceback__)):
                raise
        else:
            self._leave(event, partial(context.__exit__, None, None, None))

    def _leave(self, event: Event, leave: Callable[[], object]) -> object:
        if event in self._open:
            event.form = "with"
            del self._open[self._open.index(event) :]
        return self._run(Event(-1, ""), leave, remember=False)

    def _is_traced(self, value: Any) -> bool:
        """For a function, or the context that a generator of the adapter's has made."""
        inner = inspect.unwrap(value) if inspect.isgeneratorfunction(inspect.unwrap(value)) else value
        code = getattr(inner, "__code__", None) or getattr(getattr(value, "gen", None), "gi_code", None)
        return code in self.traced

    def _call(
        self, function: Any, receiver: object, name: str, usage: str, /, *args: Any, **kwargs: Any
    ) -> Any:
        run = partial(function, *args, **kwargs)
        if not self._open:
            return run()
        # A check is no call of the library's, and its outcome would be written as a constant.
        if getattr(function, "__module__", None) == promises.__name__:
            return self._run(Event(-1, ""), run, remember=False)
        base = self.spell(receiver if name else function)
        event = self.note(f"{base}{name and '.'}{name}({self.spell.arguments(function, args, kwargs)})")
        self.returned = None
        if self._is_traced(function):
            self._trace(event, run)
        elif (getattr(function, "__module__", None) or "").partition(".")[0] not in _NOT_THE_LIBRARY:
            event.text, event.kept = event.text + LIVE, True
            self._run(event, (lambda: None) if self.dry and usage != "used" else run, remember=True)
        else:
            local = bool(name) and self.spell.is_literal(receiver)
            event.kept, event.member = usage == "dropped" and not local, self._member(base, None)
            constant = (local or not name) and all(map(self.spell.is_literal, (*args, *kwargs.values())))
            self._run(event, run, remember=not constant and UNKNOWN not in event.text)
        self.returned = (self.returned or event) if usage == "returned" else None
        return event.result

    def _trace(self, event: Event, run: Callable[[], object]) -> None:
        """A call of the adapter's own code is printed only for a live result that it put together."""
        event.form, depth = "traced", len(self._open)
        self._open.append(event)
        try:
            event.result = run()
        finally:
            del self._open[depth:]
        if any(LIVE in each.text for each in self.events[event.number :]):
            event.text += LIVE
            if not is_atom(event.result) and not self._is_traced(event.result):
                self.spell.results.setdefault(id(event.result), event)

    def _run(self, event: Event, run: Callable[[], Any], remember: bool) -> object:
        """Runs code that is not the adapter's, and keeps the event if that changes a model."""
        self._notice_unseen()
        around, self._open = self._open, []
        try:
            event.result = result = run()
        except Exception as error:
            # The adapter may catch it. If not, the event is kept after all.
            event.kept, self.raised[error] = False, event
            raise
        finally:
            self._open, before, self._state = around, self._state, self._look()
        if before != self._state:
            event.kept, event.member = True, None
        earlier = self.spell.results.get(id(result))
        if not is_atom(result) and (remember or event.kept) and not (earlier and earlier.kept):
            self.spell.results[id(result)] = event
            for index in range(len(result)) if type(result) is tuple and around else ():
                item = self.note(f"{event.mark}[{index}]")
                self._run(item, partial(operator.getitem, result, index), remember=True)
        return result

    def _member(self, base: str, key: object) -> str | None:
        source = RESULT.match(base)
        return str(key) if base == "adapter" else source and self.events[int(source[1])].member

    def _notice_unseen(self) -> None:
        """An operator such as `+=` can change a tensor without passing the tape."""
        before, self._state = self._state, self._look()
        if before != self._state and self._open:
            self.note(UNKNOWN, kept=True)

    def _roots(self) -> Iterable[object]:
        return self.spell.variables().values()

    def _look(self) -> object:
        roots = (root for root in self._roots() if isinstance(root, nn.Module))
        return [_identity(vars(module), 2) for root in roots for module in root.modules()]


def _identity(value: object, depth: int) -> object:
    if isinstance(value, dict) and depth:
        return [(key, _identity(each, depth - 1)) for key, each in value.items()]
    return (id(value), value._version, value.data_ptr()) if isinstance(value, torch.Tensor) else id(value)
