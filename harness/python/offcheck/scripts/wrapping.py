"""Laying code out as a person would: double quotes, and long lines broken inside their brackets."""

import ast
import re
from dataclasses import dataclass

WIDTH = 110
_TOKEN = re.compile(
    r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|  #.*"""
    r"|lambda [\w, *]+:|, | (?:\+|or|and|if|else|!=|for [\w, ]+? in) |."
)


@dataclass
class _Brackets:
    opening: str
    items: list[list["str | _Brackets"]]
    """Split where a line may break. Each has its comma, and the last has the closing bracket."""

    def __str__(self) -> str:
        return self.opening + " ".join(map(_text, self.items))


def _text(parts: list[str | _Brackets]) -> str:
    return "".join(map(str, parts))


def wrapped(code: str) -> str:
    """The code stays as it is if this would change its meaning, as inside a text of several lines."""
    lines = "\n".join(part for line in code.split("\n") for part in _wrapped_line(line))
    try:
        return lines if ast.dump(ast.parse(lines)) == ast.dump(ast.parse(code)) else code
    except SyntaxError:
        return code


def _wrapped_line(line: str) -> list[str]:
    if '"""' in line:
        return [line]
    if len(line) > WIDTH and line.startswith("from "):
        line = line.replace(" import ", " import (", 1) + ")"
    top: list[str | _Brackets] = []
    open_brackets: list[_Brackets] = []
    for token in _TOKEN.findall(line):
        if token[0] == "'" and len(token) > 1 and not re.search(r'["\\]', token):
            token = f'"{token[1:-1]}"'
        parts = open_brackets[-1].items[-1] if open_brackets else top
        if token in ("(", "[", "{"):
            open_brackets.append(_Brackets(token, [[]]))
            parts.append(open_brackets[-1])
        elif open_brackets and token == ", ":
            parts.append(",")
            open_brackets[-1].items.append([])
        elif open_brackets and token[0] == token[-1] == " " and token.strip() and "#" not in token:
            open_brackets[-1].items.append([token.lstrip()])
        else:
            parts.append(token)
            if token in (")", "]", "}") and open_brackets:
                open_brackets.pop()
    return _lay_out(top, "", len(line) - len(line.lstrip()))


def _lay_out(parts: list[str | _Brackets], start: str, indent: int) -> list[str]:
    """Breaks the longest brackets. Their items line up after the opening one, unless that takes longer."""
    groups = {
        index: each
        for index, each in enumerate(parts)
        if isinstance(each, _Brackets) and len(start + _text(parts[:index])) < WIDTH
    }
    if len(start + _text(parts)) <= WIDTH or not groups:
        return [start + _text(parts)]
    at, longest = max(groups.items(), key=lambda each: len(str(each[1])))
    head = start + _text(parts[:at]) + longest.opening
    items = [*longest.items[:-1], [*longest.items[-1], *parts[at + 1 :]]]
    # The body of an `if` is indented by four as well.
    hanging = indent + (8 if _text(parts).endswith(":") else 4)
    choices = [_filled(items, head, len(head)), [head, *_filled(items, " " * hanging, hanging)]]
    return min(choices, key=lambda lines: (max(map(len, lines)) > WIDTH, len(lines)))


def _filled(items: list[list[str | _Brackets]], start: str, indent: int) -> list[str]:
    lines, is_open = _lay_out(items[0], start, indent), len(start + _text(items[0])) <= WIDTH
    for item in items[1:]:
        if is_open and len(f"{lines[-1]} {_text(item)}") <= WIDTH:
            lines[-1] += f" {_text(item)}"
        else:
            more = _lay_out(item, " " * indent, indent)
            lines, is_open = lines + more, len(more) == 1
    return lines
