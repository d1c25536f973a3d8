"""The imports and definitions that a script needs for the names in it.

A library's names are imported. Code from the adapter's file or from this package is copied, so that
the script needs neither.
"""

import ast
import builtins
import inspect
import itertools
import re
import sys
from collections.abc import Collection
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch.distributed

from offcheck.adapter import Adapter
from offcheck.models.steps import saved_in
from offcheck.networks.modules import move
from offcheck.networks.values import make_slices
from offcheck.networks.wrappers import data_parallel
from offcheck.scripts import helpers, source
from offcheck.scripts.brief import Unscriptable
from offcheck.scripts.syntax import used_names
from offcheck.worker.loading import USER_MODULE

_STANDARD = (
    "collections",
    "contextlib",
    "faulthandler",
    "os",
    "random",
    "shutil",
    "sys",
    "tempfile",
    "time",
    "traceback",
)
_SHARED = {each.__name__: each for each in (data_parallel, make_slices, move, saved_in)}
GIVEN = {**vars(helpers), **_SHARED, **{name: import_module(name) for name in _STANDARD}}
GIVEN |= {"dist": torch.distributed, "timedelta": timedelta}
"""What a script may name without defining it."""


class _Entry(NamedTuple):
    value: Any
    home: ModuleType | None = None
    """The module that has it under `name`. None for a variable of the script."""
    name: str = ""


def _is_copied(module: str) -> bool:
    return module == USER_MODULE or module.partition(".")[0] == "offcheck"


class Definitions:
    def __init__(self, adapter: Adapter, variables: Collection[str], without: Collection[str] = ()) -> None:
        """A script that does `without` some of the given names may use them for other things."""
        self._classes = type(adapter).__mro__[:-1]
        self._entries = {
            name: _Entry(value, helpers, name) for name, value in GIVEN.items() if name not in without
        }
        self._entries |= {name: _Entry(object()) for name in (*variables, "adapter")}
        self.members: set[str] = set()
        """The attributes of the adapter that the last script used."""
        self._imports: set[str] = set()
        self._blocks: dict[str, str] = {}

    def variable(self, stem: str, owner: object) -> str:
        return self._bind(stem, _Entry(owner))

    def forget_variables(self, owners: type) -> None:
        """Frees the names of those whose owners have this type."""
        self._entries = {name: it for name, it in self._entries.items() if not isinstance(it.value, owners)}

    def values(self) -> dict[str, Any]:
        """What each name that is no variable stands for."""
        return {name: entry.value for name, entry in self._entries.items() if entry.home}

    def name_of(self, value: Any) -> str | None:
        """For a module, or a function or class at the top of one."""
        if isinstance(value, ModuleType):
            return self._bind(value.__name__.rpartition(".")[2], _Entry(value, value))
        name = getattr(value, "__name__", "")
        if getattr(builtins, name, None) is value:
            return name
        for home in (_public_home(value), sys.modules["torch"]):
            if home and vars(home).get(name) is value:
                standard = home.__name__ in sys.stdlib_module_names or home.__name__ == "torch"
                return f"{self.name_of(home)}.{name}" if standard else self._global(home, name)
        return None

    def renamed(self, function: Any, stem: str) -> str:
        """For a function that is copied, and whose own name would be a poor one."""
        return self._bind(stem, _Entry(function, _module_of(function), function.__name__))

    def _global(self, home: ModuleType, name: str, taken: Collection[str] = ()) -> str:
        value = vars(home)[name]
        if getattr(value, "__module__", None) == "offcheck.contract" and value.__name__ in GIVEN:
            return str(value.__name__)
        return self._bind(name, _Entry(value, home, name), taken)

    def _bind(self, stem: str, entry: _Entry, taken: Collection[str] = ()) -> str:
        names = (stem if number == 1 else f"{stem}_{number}" for number in itertools.count(1))
        free = (name for name in names if not hasattr(builtins, name) and name not in taken)
        return next(name for name in free if self._entries.setdefault(name, entry).value is entry.value)

    def needed_by(self, code: str) -> tuple[list[str], list[str], list[str]]:
        """The imports from Python's own library, the other imports, and the definitions in order."""
        self._imports, self._blocks, self.members = set(), {}, set()
        self._define_all(code)
        if "adapter" in used_names(code):
            self._define_adapter("\n".join([code, *self._blocks.values()]))
        names: dict[str, list[str]] = {}
        for line in sorted(self._imports, key=lambda line: (line[0] != "i", line)):
            start, _, name = line.partition(" import ")
            names.setdefault(start, []).append(name)
        lines = [f"{start} import {', '.join(each)}" if each[0] else start for start, each in names.items()]
        own = [line for line in lines if re.split(r"[ .]", line)[1] in sys.stdlib_module_names]
        others = [line for line in lines if line not in own]
        return own, [*_search_path(others), *others], list(filter(None, self._blocks.values()))

    def _define_all(self, code: str) -> None:
        for name in sorted(used_names(code)):
            entry = self._entries.get(name)
            if entry and entry.home and name not in self._blocks:
                self._blocks[name] = ""
                text = self._define(name, entry.value, entry.home, entry.name)
                # After what it depends on.
                self._blocks[name] = self._blocks.pop(name) + text

    def _define(self, name: str, value: Any, home: ModuleType, original: str) -> str:
        def imported(start: str, word: str) -> str:
            self._imports.add(f"{start} {word}" + f" as {name}" * (word != name))
            return ""

        if isinstance(value, ModuleType):
            parent, _, word = value.__name__.rpartition(".")
            if _is_copied(home.__name__) and home is not helpers:
                self._imports.update(source.submodule_imports(home, original))
            return imported(f"from {parent} import" if parent else "import", word)
        if (owner := _public_home(value)) and not owner.__name__.startswith("_"):
            home, original = owner, value.__name__
        if not _is_copied(home.__name__):
            return imported(f"from {home.__name__} import", original)
        if type(value) in (bool, int, str):
            return f"{name} = {value!r}"
        node = source.definition(home, original)
        if isinstance(node, ast.ImportFrom):
            word = next(each.name for each in node.names if (each.asname or each.name) == original)
            return self._define(name, value, import_module(node.module or ""), word)
        return self._copy(node, home, {original: name})

    def _copy(self, node: ast.stmt, home: ModuleType, names: dict[str, str]) -> str:
        node = source.bare(node)
        for each in sorted(used_names(ast.unparse(node)) & vars(home).keys() - names.keys()):
            value = vars(home)[each]
            if isinstance(value, ModuleType) and _is_copied(value.__name__):
                # Without its module before it, a name must not be that of a local variable.
                local = {it.arg for it in ast.walk(node) if isinstance(it, ast.arg)} | {
                    it.id
                    for it in ast.walk(node)
                    if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store)
                }
                for attribute in source.attributes(node, {each}):
                    names[f"{each}.{attribute}"] = self._global(value, attribute, local)
            else:
                names[each] = self._global(home, each)
        text = ast.unparse(source.renamed(node, names))
        self._define_all(text)
        return text

    def _define_adapter(self, code: str) -> None:
        """Copies the adapter's classes, with only the members that the code leads to."""
        own = {"self", "cls", "super()", *(cls.__name__ for cls in self._classes)}
        bodies: dict[type, list[ast.stmt]] = {cls: [] for cls in self._classes}
        wanted = ["__init__", *sorted(source.attributes(ast.parse(code), {"adapter"}))]
        for member in wanted:
            for cls in (cls for cls in self._classes if member in vars(cls) and member not in self.members):
                bodies[cls].append(node := source.member(cls, member))
                wanted += sorted(source.attributes(node, own))
                if member not in source.attributes(node, own - {"self", "cls"}):
                    break
            self.members.add(member)
        names = {cls.__name__: self.variable(cls.__name__, cls) for cls in self._classes}
        base = ""
        for cls in reversed([cls for cls in self._classes if bodies[cls] or cls is self._classes[0]]):
            text = self._copy(source.class_of(cls.__name__, base, bodies[cls]), _module_of(cls), dict(names))
            self._blocks[f"class {cls.__name__}"], base = text, cls.__name__
        self._blocks["adapter"] = f"adapter = {names[base]}()"


def _module_of(value: object) -> ModuleType:
    if (module := inspect.getmodule(value)) is None:
        raise Unscriptable(f"{value!r} has no source")
    return module


def _public_home(value: Any) -> ModuleType | None:
    """The outermost package that has a function or class under its own name."""
    if not callable(value) or not isinstance(getattr(value, "__name__", None), str):
        return None
    parts = (getattr(value, "__module__", None) or "").split(".")
    depths = [len(parts)] if _is_copied(".".join(parts)) else range(1, len(parts) + 1)
    packages = (sys.modules.get(".".join(parts[:depth])) for depth in depths)
    return next((each for each in packages if each and vars(each).get(value.__name__) is value), None)


def _search_path(imports: list[str]) -> list[str]:
    """A library that lies beside the adapter's file is not on Python's path."""
    folder = Path(getattr(sys.modules.get(USER_MODULE), "__file__", "/")).parent
    packages = {re.split(r"[ .]", line)[1] for line in imports}
    files = [Path(getattr(sys.modules[name], "__file__", None) or folder / name) for name in packages]
    beside = any(file.parents[file.stem == "__init__"] == folder for file in files)
    return [f"sys.path.append({str(folder)!r})"] * beside
