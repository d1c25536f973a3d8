"""Every one-line fault of a library's offloading code, in two fixed halves."""

import ast
import hashlib
import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from offcheck.worker.coverage.scope import Scope
from offcheck.worker.loading import load_adapter

HALVES = ("tuning", "unseen")

# Messages, and code for other hardware or quantized kernels, which neither side can run.
_LEFT_OUT = re.compile(
    r"logger\.|warnings\.|print\(|verbose|tqdm|is_torch_version|compare_versions"
    r"|is_(npu|mlu|xpu|musa|sdaa|hpu|mps|neuron|bnb|torch_xla)_|\b(npu|mlu|xpu|musa|sdaa|hpu|mps)\b"
    r"|Int8|4bit|8bit|FP4|SCB|fp16_statistics|AffineQuant|QTensor|QBits"
)


@dataclass(frozen=True)
class Fault:
    id: str
    file: str
    function: str
    lines: tuple[int, int]
    """The first and last line of what it replaces."""
    columns: tuple[int, int]
    old: str
    new: str

    @property
    def half(self) -> str:
        return HALVES[int(self.id[-1], 16) % 2]

    def planted_in(self, source: bytes) -> bytes:
        lines, (first, last) = source.splitlines(keepends=True), self.lines
        changed = lines[first - 1][: self.columns[0]] + self.new.encode() + lines[last - 1][self.columns[1] :]
        return b"".join([*lines[: first - 1], changed, *lines[last:]])


def of_library(library: str) -> tuple[Path, list[Fault]]:
    """Its package's folder, and its faults in an order that is random, and the same every time."""
    # Libraries log as they are imported.
    logging.disable(logging.WARNING)
    scope = Scope(load_adapter(library))
    name, path = next(iter(scope.files.items()))
    found = (fault for function in scope.functions() for fault in faults_in(*function))
    return path.parents[name.count("/") - 1], sorted(found, key=lambda fault: fault.id)


def faults_in(file: str, name: str, function: ast.AST) -> Iterator[Fault]:
    seen: Counter[str] = Counter()
    for node, new in _edits(function, is_constructor=name.endswith("__init__")):
        old = ast.unparse(node)
        # Not by its line, so that a fault keeps its half in the library's next release.
        key = f"{file} {name} {old} {new}"
        seen[key] += 1
        digest = hashlib.sha256(f"{key} {seen[key]}".encode()).hexdigest()[:10]
        lines, columns = (node.lineno, node.end_lineno or 0), (node.col_offset, node.end_col_offset or 0)
        yield Fault(digest, file, name, lines, columns, old, new)


def _edits(parent: ast.AST, is_constructor: bool) -> Iterator[tuple[ast.stmt | ast.expr, str]]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.If):
            if _LEFT_OUT.search(ast.unparse(node.test)):
                yield from _edits(ast.Module(node.orelse, []), is_constructor)
                continue
            yield node.test, "False"
            if isinstance(node.test, ast.BoolOp):
                yield node.test, f"({ast.unparse(node.test.values[0])})"
        elif isinstance(node, ast.stmt) and _has_effect(node, is_constructor):
            yield node, "pass"
        yield from _edits(node, is_constructor)


def _has_effect(node: ast.stmt, is_constructor: bool) -> bool:
    """Leaving out the assignment of a variable or a new attribute would only crash at its next use."""
    match node:
        case ast.Expr(ast.Constant()) | ast.Assign(targets=[ast.Name() | ast.Tuple(), *_]):
            return False
        case ast.Assign() if is_constructor:
            return False
        case ast.Expr() | ast.AugAssign() | ast.Delete() | ast.Assign():
            text = ast.unparse(node)
            return "yield" not in text and not _LEFT_OUT.search(text)
    return False
