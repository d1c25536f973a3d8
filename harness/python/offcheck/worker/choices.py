"""The options that an adapter declares, and setting them for one action."""

import inspect
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from offcheck.adapter import Adapter
from offcheck.inheritance import overridden
from offcheck.options import Options, label
from offcheck.wire import Broken, Json
from offcheck.worker.declaration import METHODS, check_name, place_of
from offcheck.worker.loading import BUILT_IN_PACKAGE


def declared(adapter: Adapter, operations: Collection[str]) -> list[Json]:
    """One entry for each option of each operation. Raises `Broken` for a mistake in them."""
    found: dict[tuple[str, str], Json] = {}
    for attribute, options in inspect.getmembers(type(adapter), lambda each: isinstance(each, Options)):
        owner = next(cls for cls in type(adapter).__mro__ if attribute in vars(cls))
        built_in = owner.__module__.startswith(BUILT_IN_PACKAGE)
        if not options.operations:
            example = f'as in `Options("offload", {", ".join(f"{name}=[...]" for name in options.values)})`'
            raise Broken(f"{place_of(adapter, attribute)}: `{attribute}` must name its operations, {example}")
        for spelt in options.operations:
            operation = str(spelt).replace("_", "-")
            # An old release, or a subclass, may lack an operation that a built-in adapter has options for.
            if built_in and operation not in operations:
                continue
            check_name(adapter, attribute, operation, {*operations} - {"build"}, "one of its operations")
            for name in options.of_streams:
                check_name(adapter, attribute, name, options.values, "one of its options")
            stored_only = built_in and METHODS.get(operation, "before_forward") in overridden(
                adapter, attribute
            )
            for name, values in options.values.items():
                entry = {"operation": operation, "name": name, "stored_only": stored_only}
                entry["for_streams"] = name in options.of_streams
                entry |= {"for_ranks": True} if options.of_ranks else {}
                entry["values"] = _labels(adapter, attribute, name, values)
                if found.setdefault((operation, name), entry) is not entry:
                    raise Broken(f"{place_of(adapter, name)}: `{operation}` has two options named `{name}`")
    return list(found.values())


def _labels(adapter: Adapter, attribute: str, name: str, values: object) -> list[bool | int | str]:
    def mistake(problem: str) -> Broken:
        return Broken(f"{place_of(adapter, attribute)}: the option `{name}` {problem}")

    if isinstance(values, str) or not isinstance(values, Sequence) or not values:
        raise mistake(f"needs a list of the values to try, as in `{name}=[True]`")
    labels = [label(value) for value in values]
    for each in labels:
        if " at 0x" in str(each) or (type(each) is int and abs(each) >= 2**63):
            raise mistake(f"has a value that a case file cannot hold, {each}: list a word for it")
    if len({repr(each) for each in labels}) < len(labels):
        raise mistake(f"has two values that are spelt alike: {labels}")
    return labels


def lacking(offered: list[Json], operation: str, chosen: Json) -> str | None:
    """Why a step cannot be taken as its case says, if it cannot."""
    values = {each["name"]: each["values"] for each in offered if each["operation"] == operation}
    for name, value in chosen.items():
        if repr(value) not in map(repr, values.get(name, ())):
            return f"the adapter's `{operation}` has no option {name} = {value!r}"
    return None


@contextmanager
def choosing(adapter: Adapter, chosen: Json) -> Iterator[None]:
    if chosen:
        vars(adapter)["_offcheck_chosen"] = chosen
    try:
        yield
    finally:
        if chosen:
            del vars(adapter)["_offcheck_chosen"]
