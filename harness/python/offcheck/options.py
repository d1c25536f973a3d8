"""The options of a library's calls, which cases choose among."""

import json
from collections.abc import Iterable
from typing import Any


def label(value: Any) -> bool | int | str:
    """How a case file spells a value."""
    if type(value) in (bool, int, str):
        return value  # type: ignore[no-any-return]
    return str(getattr(value, "__name__", value))


class Options:
    """Options for the steps of some operations, each with the values to try besides its default.

        class Mine(Adapter):
            tuning = Options("offload", pin=[True], prefetch=[1, 2])

            def offload(self, model, module, to, device, layout):
                mylib.offload(model.get_submodule(module), device, **self.tuning)

    Read from the adapter, it is a dict of what the current step has chosen. No value may change what
    the step means: if one does, call `unpromised`.
    """

    def __init__(self, *operations: str, **values: Any) -> None:
        self.operations, self.values = operations, values
        self.of_streams: tuple[str, ...] = ()
        self.of_ranks = False

    def for_streams(self, *names: str) -> "Options":
        """Marks those that start or tune work on streams. Most cases with a `tower` set them."""
        self.of_streams = names
        return self

    def for_ranks(self) -> "Options":
        """Marks them all as for cases with several processes, and no others."""
        self.of_ranks = True
        return self

    def __get__(self, adapter: object, owner: object = None) -> Any:
        if adapter is None:
            return self
        chosen = getattr(adapter, "_offcheck_chosen", {})
        return {
            name: value
            for name, values in self.values.items()
            for value in values
            if name in chosen and repr(label(value)) == repr(chosen[name])
        }


def chosen_in(words: Iterable[str]) -> dict[str, Any]:
    """The options of a way or a step, from `NAME` and `NAME=VALUE` as a case has them."""

    def value_of(text: str) -> Any:
        try:
            return json.loads(text or "true")
        except ValueError:
            return text

    return {name: value_of(text) for name, _, text in (word.partition("=") for word in words)}
