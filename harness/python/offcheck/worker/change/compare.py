"""Comparing the library's source with an older copy, statement by statement, whatever the layout."""

import ast
import copy
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from fnmatch import fnmatchcase
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from offcheck.adapter import Adapter
from offcheck.wire import Json, printable
from offcheck.worker.coverage.scope import Definition, defined, library_files

# Two releases of a large library differ in more files than can be parsed before the user loses patience.
MOST_BYTES = 3 << 20
# With more changed functions, nearly every case would differ in some, and comparing them would take long.
MOST_COMPARED = 20
_BLOCKS = ("body", "handlers", "orelse", "finalbody", "cases")


@dataclass(frozen=True)
class _Statement:
    """Without the statements inside it."""

    meaning: str
    depth: int
    block: str
    line: int
    last_line: int


def compare(adapter: Adapter, older_folders: Sequence[str]) -> Json:
    """The protocol's `Edits`."""
    imported = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}

    def urgency(file: tuple[str, Path, bytes]) -> tuple[bool, bool]:
        offloads = any(fnmatchcase(file[0], pattern) for pattern in adapter.offloading_code)
        return not offloads, str(file[1]) not in imported

    differing = sorted(_differing(adapter, [*map(Path, older_folders)]), key=urgency)
    # A file that has gone leaves nothing to aim at.
    edits: Json = {
        "files": [printable(name) for name, path, _ in differing if path.exists()],
        "statements": [],
    }
    edits |= {"functions": [], "not_followed": 0, "unread_files": 0}
    room = MOST_BYTES
    for name, path, old in differing:
        new = path.read_bytes() if path.is_file() else b""
        room -= len(new)
        found = between(old, new) if room >= 0 else None
        if found is None:
            edits["unread_files"] += 1
        else:
            edits["statements"] += [{"file": printable(name), "path": str(path), **it} for it in found[0]]
            edits["not_followed"] += found[1]
            both = {it["function"] for it in found[0]} & {each for each, _ in defined(ast.parse(old))}
            edits["functions"] += [(printable(name), each) for each in sorted(both)]
    return edits if len(edits["functions"]) <= MOST_COMPARED else edits | {"functions": []}


def _differing(adapter: Adapter, older_folders: list[Path]) -> Iterator[tuple[str, Path, bytes]]:
    files = dict(library_files(adapter))
    tops = {name.partition("/")[0]: path.parents[name.count("/")] for name, path in files.items()}
    for top, root in tops.items():
        # What the baseline lacks altogether, it imports from where the code under test does.
        folder = next((each for each in older_folders if (each / top).exists()), root)
        if folder == root:
            continue
        older = {str(file.relative_to(folder)) for file in (folder / top).rglob("*.py")}
        for name in sorted(older.union(each for each in files if each.partition("/")[0] == top)):
            old, new = (file.read_bytes() if file.is_file() else b"" for file in (folder / name, root / name))
            if old.splitlines() != new.splitlines():
                yield name, root / name, old


def between(old_source: bytes, new_source: bytes) -> tuple[list[Json], int] | None:
    """The statements of the changed functions, and the number of other changes. None if one is no Python."""
    try:
        old, new = ast.parse(old_source), ast.parse(new_source)
    except (SyntaxError, ValueError):
        return None
    older: dict[str, list[Definition]] = {}
    for name, function in defined(old):
        # A property's getter and setter have one name.
        older.setdefault(name, []).append(function)
    text, found = decode_source(new_source).split("\n"), []
    not_followed = _rebound(_imports(old), _imports(new))
    for name, function in defined(new):
        now = list(_flat(function, 0))
        changed, gone = _changed(list(_flat(older[name].pop(0), 0)) if older.get(name) else [], now)
        # A new signature takes effect when the function is entered.
        changed = {max(index, 1) for index in changed}
        # Only whole lines are traced, so a line counts for the first statement on it.
        followed = [
            index for index in range(1, len(now)) if index == 1 or now[index].line > now[index - 1].last_line
        ]
        not_followed += gone + len(changed.difference(followed))
        found += [
            {"function": name, "line": it.line, "last_line": it.last_line, "changed": index in changed}
            | {"text": printable(text[it.line - 1].strip())}
            for index, it in ((index, now[index]) for index in followed)
            if changed or gone
        ]
    changed, gone = _changed(*(list(_outside_functions(module)) for module in (old, new)))
    return found, not_followed + len(changed) + gone + sum(map(len, older.values()))


def _changed(old: list[_Statement], new: list[_Statement]) -> tuple[set[int], int]:
    """Indices into `new`, and how many statements are gone with no neighbour to stand for them."""
    keys = [[(it.depth, it.block, it.meaning) for it in side] for side in (old, new)]
    changed: list[int | None] = []
    for kind, first, last, start, end in SequenceMatcher(
        None, keys[0], keys[1], autojunk=False
    ).get_opcodes():
        if kind == "delete":
            gone = old[first:last]
            outermost = (
                it for index, it in enumerate(gone) if all(it.depth <= each.depth for each in gone[:index])
            )
            changed += [_neighbour(it, new, start) for it in outermost]
        elif kind != "equal":
            changed += range(start, end)
    return {index for index in changed if index is not None}, changed.count(None)


def _neighbour(gone: _Statement, new: list[_Statement], place: int) -> int | None:
    """The next statement of its block, or else the one before."""
    before = next((index for index in reversed(range(place)) if new[index].depth <= gone.depth), -1)
    beside = (index for index in (place, before) if 0 <= index < len(new))
    return next((it for it in beside if (new[it].depth, new[it].block) == (gone.depth, gone.block)), None)


def _imports(module: ast.Module) -> dict[str, str]:
    """Where each name that a file imports comes from."""
    statements = (node for node in ast.walk(module) if isinstance(node, ast.Import | ast.ImportFrom))
    return {
        each.asname or each.name: f"{getattr(node, 'module', '')} {each.name}"
        for node in statements
        for each in node.names
    }


def _rebound(old: dict[str, str], new: dict[str, str]) -> int:
    return sum(old.get(name, source) != source for name, source in new.items())


def _flat(node: Any, depth: int, block: str = "") -> Iterator[_Statement]:
    match node:
        case ast.Expr(ast.Constant()) | ast.Global() | ast.Nonlocal() | ast.AnnAssign(value=None):
            return
    head = copy.copy(node)
    inner = [(name, child) for name in _BLOCKS for child in vars(head).pop(name, ())]
    line = _line(node)
    last_line = max(line, _line(inner[0][1]) - 1) if inner else node.end_lineno
    yield _Statement(ast.dump(head), depth, block, line, last_line)
    for name, child in inner:
        yield from _flat(child, depth + 1, name)


def _line(node: Any) -> int:
    return int(node.pattern.lineno if isinstance(node, ast.match_case) else node.lineno)


def _outside_functions(module: ast.Module) -> Iterator[_Statement]:
    """This takes the functions and imports out of `module`."""

    class Stripped(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            gone = isinstance(node, Definition | ast.Import | ast.ImportFrom)
            return None if gone else self.generic_visit(node)

    for node in Stripped().visit(module).body:
        yield from _flat(node, 0)
