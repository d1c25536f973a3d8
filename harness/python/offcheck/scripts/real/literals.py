"""Settings and other data, as a person would write them."""

import keyword
from itertools import groupby
from typing import Any

from offcheck.wire import Json

_LONGEST_RUN = 8
"""More equal numbers in a row are written as a product."""


def literal(value: Any) -> str:
    if isinstance(value, dict):
        if value and all(map(is_name, value)):
            return f"dict({keywords(value)})"
        return "{" + ", ".join(f"{key!r}: {literal(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        parts: list[str | list[str]] = []
        for text, run in groupby(map(literal, value)):
            count = len([*run])
            if count > _LONGEST_RUN or (count > 1 and len(text) * count > 5 * _LONGEST_RUN):
                parts.append(f"[{text}] * {count}")
            elif parts and isinstance(parts[-1], list):
                parts[-1] += [text] * count
            else:
                parts.append([text] * count)
        return " + ".join(it if isinstance(it, str) else f"[{', '.join(it)}]" for it in parts) or "[]"
    # Python does not print an infinity as it reads it.
    return f"float('{value}')" if isinstance(value, float) and value - value != 0 else repr(value)


def keywords(values: Json) -> str:
    if not all(map(is_name, values)):
        return f"**{literal(values)}"
    return ", ".join(f"{key}={literal(value)}" for key, value in values.items())


def is_name(key: object) -> bool:
    return isinstance(key, str) and key.isascii() and key.isidentifier() and not keyword.iskeyword(key)


def by_prefix(entries: dict[str, str]) -> str | None:
    """An expression in `name` that gives the entry of each module, if the start of its path decides that."""
    starts: dict[str, list[str]] = {}
    for name, entry in sorted(entries.items(), key=lambda each: -each[0].count(".")):
        if entry != entries.get(name.rpartition(".")[0]):
            starts.setdefault(entry, []).append(name)
    for name, entry in entries.items():
        if next((it for it in starts if name.startswith(tuple(starts[it]))), entries[""]) != entry:
            return None
    tests = (
        f"{entry} if name.startswith({names[0] if len(names) == 1 else tuple(names)!r}) else "
        for entry, names in starts.items()
    )
    return "".join(tests) + entries[""]
