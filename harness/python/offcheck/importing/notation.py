"""The ways to write a device map down: as JSON, as Python, or with a line for each entry as in YAML."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

_WRAPPERS = ("device_map", "hf_device_map")
# What word processors and web pages put in.
_PLAIN = str.maketrans("\u201c\u201d\u2018\u2019\u00a0", "\"\"'' ")
_STRING = r""""[^"\n]*"|'[^'\n]*'"""
_STRING_OR_NOISE = re.compile(rf"({_STRING})|(?:#|//|^ *```|^---).*|/\*(?s:.*?)\*/", re.MULTILINE)
_PYTHON = re.compile(r"\s*(?:[\w.]+\s*(?::[^=\n]+)?=\s*)?[\w.]*[{\[(]")
_LINE = re.compile(rf"({_STRING}|[\w.-]+)\s*[:=]\s*(.*?),?")


class Unreadable(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


class Entry(NamedTuple):
    line: int
    key: str
    target: str


def entries(text: str) -> Iterator[Entry]:
    text = "\n".join(text.translate(_PLAIN).splitlines())
    # Lines keep their numbers.
    text = _STRING_OR_NOISE.sub(lambda found: found[1] or "\n" * found[0].count("\n"), text)
    lines = [line.strip() for line in text.split("\n")]
    return _of_python(lines) if _PYTHON.match(text) else _of_lines(lines)


def _of_lines(lines: list[str]) -> Iterator[Entry]:
    for number, line in enumerate(lines, 1):
        if found := _LINE.fullmatch(line):
            key, target = (part.strip("\"'") for part in found.groups())
            if target:
                yield Entry(number, key, target)
            elif key not in _WRAPPERS:
                raise Unreadable(
                    number, f"`{key}` has no device. Write names in full, as in `{key}.layer: 0`"
                )
        elif line:
            raise Unreadable(number, f"`{line[:60]}` is not an entry such as `encoder: 0`")


def _of_python(lines: list[str]) -> Iterator[Entry]:
    try:
        first, *others = ast.parse("\n".join(lines).rstrip().removesuffix(",")).body
    except SyntaxError as error:
        raise Unreadable(error.lineno or 1, f"{error.msg}, in `{(error.text or '').strip()[:60]}`") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise Unreadable(1, f"it cannot be parsed: {error}") from None
    if others:
        raise Unreadable(others[0].lineno, "something follows the map: keep only the map")
    return _of_node(getattr(first, "value", None) or first)


def _of_node(node: ast.expr | ast.stmt) -> Iterator[Entry]:
    match node:
        case ast.Dict(keys=[ast.Constant(value=key)], values=[ast.Dict() as inner]) if key in _WRAPPERS:
            yield from _of_node(inner)
        case ast.Dict(keys=keys, values=values):
            yield from (_entry(key or value, value) for key, value in zip(keys, values, strict=True))
        # OrderedDict({...}), or before Python 3.12, OrderedDict([(key, value), ...]).
        case ast.Call(args=[inner], keywords=[]):
            yield from _of_node(inner)
        case ast.List(elts=pairs):
            for pair in pairs:
                yield from _of_node(pair)
        case ast.Tuple(elts=[key, value]):
            yield _entry(key, value)
        case _:
            raise Unreadable(node.lineno, f"`{ast.unparse(node)[:60]}` is not a map from names to devices")


def _entry(key: ast.expr, value: ast.expr) -> Entry:
    if not (isinstance(key, ast.Constant) and isinstance(key.value, str)):
        raise Unreadable(key.lineno, f"the name `{ast.unparse(key)}` needs quotes")
    if isinstance(value, ast.Dict):
        advice = f"Write names in full, as in `{key.value}.layer`"
        raise Unreadable(key.lineno, f"`{key.value}` holds another map. {advice}")
    # device(type='cuda', index=0) is how a torch.device prints.
    parts = (
        [*value.args, *(word.value for word in value.keywords)] if isinstance(value, ast.Call) else [value]
    )
    words = (str(part.value) if isinstance(part, ast.Constant) else ast.unparse(part) for part in parts)
    return Entry(key.lineno, key.value, ":".join(words))
