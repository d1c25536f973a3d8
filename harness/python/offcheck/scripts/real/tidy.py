"""Edits of a script's statements that keep their meaning, and leave what a person would have written."""

import ast
import re
from collections.abc import Mapping

from offcheck.scripts.syntax import indent
from offcheck.scripts.wrapping import WIDTH

_PURE = ("config", "original", "inputs", "other_inputs", "device_map", "folder", "other_folder", "fresh")
"""Variables whose expression can be dropped, or moved to where it is used."""
_LOADING = r"\w+\.from_pretrained\(checkpoint\)"


def block(opening: str, statements: list[str]) -> str:
    return "\n".join([opening, *indent("\n".join(statements).splitlines())])


def _names(statement: str, context: type = ast.expr_context) -> list[ast.Name]:
    nodes = ast.walk(ast.parse(statement))
    return [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, context)]


def _count(name: str, statement: str, context: type = ast.Load) -> int:
    return sum(node.id == name for node in _names(statement, context)) if name in statement else 0


def renamed(statement: str, names: Mapping[str, str]) -> str:
    """Only variables change, and no text, attribute or keyword."""
    lines = statement.encode().split(b"\n")
    for node in sorted(_names(statement), key=lambda node: (node.lineno, node.col_offset), reverse=True):
        if node.id in names:
            line = lines[node.lineno - 1]
            lines[node.lineno - 1] = (
                line[: node.col_offset] + names[node.id].encode() + line[node.end_col_offset :]
            )
    return b"\n".join(lines).decode()


def with_copied_inputs(statement: str) -> str:
    """A model may write to them."""
    if _count("inputs", statement, ast.Store):
        return statement
    return renamed(statement, {"inputs": "copy.deepcopy(inputs)"})


def without_alias(statements: list[str]) -> list[str]:
    """A value that is made in a `with` block can get its last name at once."""
    alias = re.fullmatch(r"(\w+) = (\w+)", statements[-1]) if statements else None
    before = "\n".join(statements[:-1])
    if not alias or _count(alias[1], before, ast.expr_context) or not _count(alias[2], before, ast.Store):
        return statements
    return [renamed(each, {alias[2]: alias[1]}) for each in statements[:-1]]


def saved_once(statements: list[str]) -> list[str]:
    """Two models that load what is made of a `fresh` one, such as a LoRA, can load it from one folder."""
    starts = [index for index, each in enumerate(statements) if each == "folder = tempfile.mkdtemp()"]
    ends = [index + 1 for index, each in enumerate(statements) if _count("fresh", each)]
    if len(ends) != 2 or not all(".save_pretrained(folder" in statements[end - 1] for end in ends):
        return statements
    first, second = (slice(max(start for start in starts if start < end), end) for end in ends)
    if statements[first] != statements[second]:
        return statements
    # A folder that is made between them needs another name.
    taken = next((start for start in starts if first.stop <= start < second.start), second.start)
    between = [renamed(each, {"folder": "other_folder"}) for each in statements[taken : second.start]]
    return [*statements[:taken], *between, *statements[second.stop :]]


def unsaved(statements: list[str]) -> list[str] | None:
    """With copies of the `original` in place of its checkpoint. None if that serves for anything else."""
    saving = ("checkpoint = tempfile.mkdtemp()", "original.save_pretrained(checkpoint)")
    rest = [
        re.sub(rf"^(\w+) = {_LOADING}$", r"\1 = copy.deepcopy(original)", each)
        for each in statements
        if each not in saving
    ]
    return None if any(_count("checkpoint", each) for each in rest) else rest


def named_once(statements: list[str]) -> list[str]:
    """Two models that get the same random tensors, such as a LoRA's, can get them from one variable."""
    seeded = [index for index, each in enumerate(statements) if each.startswith("generator = ")]
    uses = [index for index, each in enumerate(statements) if _count("generator", each)]
    if not uses or uses != [index + 1 for index in seeded] or len({statements[it] for it in seeded}) > 1:
        return statements
    tensors = {_tensors_in(statements[index]) for index in uses}
    if len(tensors) > 1 or not (text := tensors.pop()):
        return statements
    named = [each.replace(text, "weights") for each in statements]
    if any(_count("generator", each) for each in named):
        return statements
    named[seeded[0]] = "weights = " + text.replace(", generator=generator", "")
    return [each for index, each in enumerate(named) if index not in seeded[1:]]


def _tensors_in(statement: str) -> str | None:
    """The text of its first dict."""
    dicts = (node for node in ast.walk(ast.parse(statement)) if isinstance(node, ast.Dict))
    return next((ast.get_source_segment(statement, node) for node in dicts), None)


def tidied(statements: list[str]) -> list[str]:
    statements = _without_last_copy([each for each in statements if each])
    for name in ("expected", "got"):
        _narrow(name, statements)
    for index in reversed(range(len(statements))):
        name, _, value = statements[index].partition(" = ")
        if name.endswith(", inputs") and not _uses("inputs", statements, index):
            statements[index] = f"{name.removesuffix('inputs')}_ = {value}"
        if name not in (*_PURE, "model", "reference"):
            continue
        uses = _uses(name, statements, index)
        if not uses:
            is_idle = name in _PURE or (name == "reference" and re.fullmatch(_LOADING, value))
            statements[index] = "" if is_idle and not _count(name, value) else value
        elif name in _PURE and len(uses) == 1 and (merged := _inlined(name, value, statements[uses[0]])):
            statements[index], statements[uses[0]] = "", merged
        elif uses[0] == index + 1 and statements[index + 1].startswith((f"{name}.to(", f"{name}.eval(")):
            statements[index : index + 2] = statements[index] + statements[index + 1].removeprefix(name), ""
    statements = [each for each in statements if each]
    return [
        each
        for each, after in zip(statements, [*statements[1:], ""], strict=True)
        if not _is_reseeded(each, after)
    ]


def _narrow(name: str, statements: list[str]) -> None:
    """Takes the part of a result that is compared where that result is made."""
    places = [index for index, each in enumerate(statements) if each.startswith(f"{name} = ")][-2:]
    if len(places) < 2 or _uses(name, statements, places[0]) != places[1:]:
        return
    whole, part = (statements[index].removeprefix(f"{name} = ") for index in places)
    if not part.startswith((f"{name}.", f"{name}[")):
        return
    lookup, made = part.removeprefix(name), ast.parse(whole, mode="eval").body
    for key, value in zip(made.keys, made.values, strict=True) if isinstance(made, ast.Dict) else ():
        if key and lookup.startswith(first := f"[{ast.unparse(key)}]"):
            whole, lookup = ast.unparse(value), lookup.removeprefix(first)
            break
    statements[places[0]], statements[places[1]] = f"{name} = {whole}{lookup}", ""


def _is_reseeded(statement: str, following: str) -> bool:
    return all(each.startswith("torch.manual_seed(") for each in (statement, following))


def _uses(name: str, statements: list[str], assigned: int) -> list[int]:
    """The index of a statement for each read of the value that one statement assigns."""
    uses = []
    for index in range(assigned + 1, len(statements)):
        uses += [index] * _count(name, statements[index])
        if _count(name, statements[index], ast.Store):
            break
    return uses


def _inlined(name: str, value: str, statement: str) -> str | None:
    if statement.startswith(("for ", "with ", "if ")) or " for " in statement:
        return None
    merged = renamed(statement, {name: value})
    if value.startswith("dict("):
        merged = merged.replace(f"**{value}", value[5:-1]) if value != "dict()" else merged
    return (
        merged if all(len(line) <= WIDTH for line in merged.splitlines()) or name.endswith("folder") else None
    )


def _without_last_copy(statements: list[str]) -> list[str]:
    """The original need not be kept for the last model that is made of it."""
    last = max((index for index, each in enumerate(statements) if _count("original", each)), default=0)
    if not (copied := re.fullmatch(r"(model|reference) = copy\.deepcopy\(original\)", statements[last])):
        return statements
    return [*(renamed(each, {"original": copied[1]}) for each in statements[:last]), *statements[last + 1 :]]
