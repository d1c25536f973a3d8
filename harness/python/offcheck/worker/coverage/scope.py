"""The library's offloading code, as the adapter's `offloading_code` picks it."""

import ast
import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from importlib.util import find_spec
from pathlib import Path

from offcheck.adapter import Adapter
from offcheck.wire import Broken
from offcheck.worker.declaration import place_of
from offcheck.worker.loading import adapter_file, packages_of

Definition = ast.FunctionDef | ast.AsyncFunctionDef


class Scope:
    def __init__(self, adapter: Adapter) -> None:
        patterns = adapter.offloading_code
        if isinstance(patterns, str):
            raise Broken(f"{place_of(adapter, 'offloading_code')}: `offloading_code` must be a list")
        wanted = [each for each in patterns if not each.startswith("!")] or ["*"]
        self._left_out = [each[1:] for each in patterns if each.startswith("!")]
        self.files = {
            name: path
            for name, path in library_files(adapter)
            if any(fnmatchcase(name, each) for each in wanted)
        }
        """By their paths from the folder that holds the package."""
        if not self.files:
            raise Broken(
                f"{place_of(adapter, 'offloading_code')}: --coverage finds no source file of the library: "
                "name its `packages`, and check any `offloading_code`"
            )

    def functions(self) -> Iterator[tuple[str, str, Definition]]:
        """Each function and method that is not inside another function, after its file and its name."""
        for file, path in self.files.items():
            for name, node in defined(ast.parse(path.read_bytes())):
                if not any(fnmatchcase(name, each) or fnmatchcase(file, each) for each in self._left_out):
                    yield file, name, node


def library_files(adapter: Adapter) -> list[tuple[str, Path]]:
    """Each source file, after its path from the folder that holds the package."""
    found: list[tuple[str, Path]] = []
    own = adapter_file()
    # An adapter's name stands for a package only if it uses one of that name.
    used = {*adapter.packages, *sys.modules, *(name.partition(".")[0] for name in _imported_by(own))}
    for spec in filter(None, (find_spec(name) for name in packages_of(adapter) if name in used)):
        for folder in map(Path, spec.submodule_search_locations or ()):
            found += [(str(path.relative_to(folder.parent)), path) for path in sorted(folder.rglob("*.py"))]
        if not spec.submodule_search_locations and spec.origin and spec.origin.endswith(".py"):
            found.append((Path(spec.origin).name, Path(spec.origin)))
    if own and not found:
        # A library that is no package lies beside its adapter, or in it.
        beside = [own.with_name(f"{name}.py") for name in _imported_by(own)]
        found = [(path.name, path) for path in sorted({own, *filter(Path.is_file, beside)})]
    return found


def _imported_by(file: Path | None) -> Iterator[str]:
    """From its source, since a method may import its library only when it is called."""
    for node in ast.walk(ast.parse(file.read_bytes() if file else "")):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module


def defined(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, Definition]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, Definition):
            yield prefix + child.name, child
        elif isinstance(child, ast.stmt | ast.ExceptHandler):
            yield from defined(child, f"{prefix}{child.name}." if isinstance(child, ast.ClassDef) else prefix)
