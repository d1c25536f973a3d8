"""From the lines of the logs to what is left of each function."""

import ast
import json
from collections import defaultdict

from offcheck.wire import Json, printable
from offcheck.worker.coverage.log import DEFAULT, FROM_OUTSIDE
from offcheck.worker.coverage.scope import Definition, Scope

Moves = dict[int, set[int]]
"""For each line that ran, the lines that came next."""


def summarise(scope: Scope, lines: list[str]) -> list[Json]:
    moves: dict[str, Moves] = defaultdict(lambda: defaultdict(set))
    uses: dict[tuple[str, str], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for file, *entry in map(json.loads, lines):
        if len(entry) == 2:
            moves[file][entry[0]].add(entry[1])
            moves[file].setdefault(entry[1], set())
        else:
            uses[file, entry[0]][entry[1]].add(entry[2])
    described = (
        {"file": printable(file), "name": name} | _left_of(node, moves[file]) | _unvaried(uses[file, name])
        for file, name, node in scope.functions()
    )
    return [each for each in described if each["statements"]]


def _left_of(function: Definition, moves: Moves) -> Json:
    statements = [each for each in ast.walk(function) if each is not function and _does_something(each)]
    missed, branches, missed_branches = [], 0, []
    for statement in (each for each in statements if isinstance(each, ast.stmt)):
        own = _own_lines(statement)
        if not any(line in moves for line in own):
            missed.append(statement.lineno)
        for way, taken in _branches(statement, {to for line in own for to in moves.get(line, ())} - {*own}):
            branches += 1
            missed_branches += [] if taken else [(statement.lineno, way)]
    counts = {"statements": len(statements), "branches": branches}
    return counts | {"missed": sorted(missed), "missed_branches": sorted(missed_branches)}


def _does_something(node: ast.AST) -> bool:
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    is_declaration = isinstance(node, ast.AnnAssign) and node.value is None
    is_nothing = isinstance(node, (ast.Global, ast.Nonlocal, ast.Pass))
    return isinstance(node, ast.stmt) and not (is_text or is_declaration or is_nothing)


def _own_lines(statement: ast.stmt) -> range:
    """Without those of the statements inside it."""
    body = getattr(statement, "body", None)
    last = body[0].lineno - 1 if body else statement.end_lineno or 0
    return range(statement.lineno, max(statement.lineno, last) + 1)


def _branches(statement: ast.stmt, successors: set[int]) -> list[tuple[bool, bool]]:
    """Into its body or past it, each with whether that happened."""
    if not isinstance(statement, (ast.If, ast.For, ast.While)):
        return []
    body = range(statement.body[0].lineno, (statement.body[-1].end_lineno or 0) + 1)
    # Lines cannot tell the ways apart if the body shares one, and a constant has only one way.
    if statement.lineno in body or isinstance(getattr(statement, "test", None), ast.Constant):
        return []
    return [(way, any((line in body) == way for line in successors)) for way in (True, False)]


def _unvaried(uses: dict[str, set[str]]) -> Json:
    return {
        "always_default": sorted(name for name, seen in uses.items() if seen == {DEFAULT}),
        "never_default": sorted(
            name for name, seen in uses.items() if FROM_OUTSIDE in seen and DEFAULT not in seen
        ),
    }
