"""From events to statements: only those that matter, and with few variables."""

import re
from collections import Counter
from collections.abc import Collection

from torch import nn

from offcheck.scripts.brief import Unscriptable
from offcheck.scripts.definitions import Definitions
from offcheck.scripts.recording.spelling import LIVE, RESULT, UNKNOWN, Event
from offcheck.scripts.syntax import indent


class Listing:
    def __init__(self, events: list[Event], definitions: Definitions, members: Collection[str]) -> None:
        """`members` are the attributes of the adapter that the script reads, and so must keep up to date."""
        self._events, self._definitions, self._members = events, definitions, members
        self._uses = Counter[Event]()
        self._chosen: dict[Event, list[Event]] = {}

    def statements(self, steps: list[tuple[list[Event], str]]) -> list[list[str]]:
        """Each step comes with the variable of the scope that it opens, if it opens one."""
        chosen = [(self._choose(events), scope) for events, scope in reversed(steps)]
        if not self._uses.keys() <= self._chosen.keys():
            raise Unscriptable("the adapter uses a value from inside one of its helpers")
        return [self._print(events, scope) for events, scope in reversed(chosen)]

    def _sources(self, event: Event) -> list[Event]:
        return [self._events[number] for number in sorted(map(int, RESULT.findall(event.text)), reverse=True)]

    def _choose(self, events: list[Event]) -> list[Event]:
        """Goes backwards, so that every use of a result is known by the time its event comes."""
        chosen: list[Event] = []
        for event in reversed(events):
            used = event in self._uses
            inner = [] if event.form == "traced" and used else self._choose(event.inner)
            if event.form == "traced" and not used:
                chosen[:0] = inner
            elif used or inner or (event.kept and (event.member is None or event.member in self._members)):
                if UNKNOWN in event.text:
                    raise Unscriptable("the adapter passes on a value that a script cannot name")
                self._chosen[event] = inner
                self._uses.update(self._sources(event))
                chosen.insert(0, event)
        return chosen

    def _print(self, events: list[Event], scope: str) -> list[str]:
        pending: list[tuple[Event, str]] = []
        for event in events:
            text = event.text
            for source in self._sources(event):
                is_last = pending and pending[-1][0] is source and source.form in ("expression", "traced")
                word = pending.pop()[1] if is_last and self._uses[source] == 1 else self._name(source)
                text = text.replace(f"\0{source.number}\0", word)
            pending.append((event, text.replace(LIVE, "")))
        lines = []
        for event, text in pending:
            name, inner = event in self._uses and self._name(event), self._print(self._chosen[event], scope)
            if event.form == "with":
                lines += [f"with {text} as {name}:" if name else f"with {text}:", *indent(inner or ["pass"])]
            else:
                text = f"{scope}.enter_context({text})" if event.form == "open" else text
                lines += [f"{name} = {text}" if name else text, *inner]
        return "\n".join(lines).splitlines()

    def _name(self, event: Event) -> str:
        kind = "Module" if isinstance(event.result, nn.Module) else type(event.result).__name__
        if "Output" in kind:
            kind = "Output"
        elif isinstance(event.result, dict) and {*map(type, event.result.values())} in (
            {int},
            {str},
            {int, str},
        ):
            kind = "PlannedMap"
        return self._definitions.variable(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind).lower().strip("_"), event)
