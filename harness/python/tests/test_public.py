"""The built-in adapters use only what a user's adapter can."""

import ast
import re
from pathlib import Path

import offcheck
import pytest
from offcheck import Adapter, Generated, Way
from offcheck.models.repertoire import Repertoire, for_generated
from offcheck.wire import Broken
from offcheck.worker.declaration import offered_by

PACKAGE = Path(offcheck.__file__).parent
ADAPTERS = sorted((PACKAGE / "adapters").rglob("*.py"))
DOCS = Path(__file__).parents[3] / "docs" / "reference" / "adapter-api.md"


def nodes(files, kind):
    return [
        node for file in files for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, kind)
    ]


def taken(file):
    """The full names of all that a file takes from offcheck."""
    found, modules = set(), {}
    for node in nodes([file], ast.Import):
        found |= {each.name for each in node.names}
    for node in nodes([file], ast.ImportFrom):
        for each in node.names if node.level or node.module.startswith("offcheck") else ():
            name = f"{node.module}.{each.name}" if not node.level else f"offcheck, relatively: {each.name}"
            if not node.level and _is_module(name):
                modules[each.asname or each.name] = name
            else:
                found.add(name)
    for node in nodes([file], ast.Attribute):
        if getattr(node.value, "id", None) in modules:
            found.add(f"{modules[node.value.id]}.{node.attr}")
    return {name for name in found if name.startswith("offcheck")}


def _is_module(name):
    path = PACKAGE.parent.joinpath(*name.split("."))
    return path.is_dir() or path.with_suffix(".py").is_file()


def test_they_import_only_what_users_are_told_of():
    rows = re.findall(r"^\| `(offcheck\.[\w.]+)` \| (.*) \|$", DOCS.read_text(), re.MULTILINE)
    helpers = {f"{module}.{name}" for module, text in rows for name in re.findall(r"`(\w+)`", text)}
    used = {name for file in ADAPTERS for name in taken(file)}
    assert {"offcheck.Way", "offcheck.models.steps.reloaded"} <= used
    assert {name for name in used if "._" in name} == set()
    public = helpers | {f"offcheck.{name}" for name in offcheck.__all__}
    assert {name for name in used - public if not name.startswith("offcheck.adapters.")} == set()


def subclasses(name):
    for cls in nodes(ADAPTERS, ast.ClassDef):
        if name in map(ast.unparse, cls.bases):
            yield cls
            yield from subclasses(cls.name)


def test_offcheck_reads_no_private_name_of_theirs():
    assert [name for name in vars(Adapter) if re.match("_[a-z]", name)] == []
    members = [node for cls in subclasses("Adapter") for top in cls.body for node in ast.walk(top)]
    stored = (node for node in members if isinstance(getattr(node, "ctx", None), ast.Store))
    defined = {getattr(node, "id", "") for node in stored} | {getattr(node, "name", "") for node in members}
    private = {name for name in defined if name and re.match("_[a-z]", name)}
    assert {"_for_dispatch", "_before_reading", "_spelling"} <= private
    rest = sorted({*PACKAGE.rglob("*.py")} - {*ADAPTERS})
    read = {node.attr for node in nodes(rest, ast.Attribute) if "adapter" in ast.unparse(node.value)}
    assert private & (read | {node.value for node in nodes(rest, ast.Constant)}) == set()


class Parent(Adapter):
    ways = (Way("native", lambda model: model),)
    generated_models = Generated(ways=ways)

    def offload(self, *_): ...
    def remove(self, model): ...


@pytest.mark.parametrize(
    ("members", "ways"),
    [
        ({}, ["native"]),
        ({"validate": lambda *_: None}, ["native"]),
        ({"remove": lambda *_: None}, ["native", "offload"]),
        ({"offload": lambda *_: None}, ["offload"]),
        ({"dispatch": lambda *_: None}, ["dispatch", "offload"]),
        ({"offload": None}, []),
    ],
)
def test_a_subclass_is_tested_through_each_method_that_it_overrides(members, ways):
    adapter = type("Child", (Parent,), members)()
    assert list(Repertoire(adapter, offered_by(adapter)).ways) == ways
    generated = for_generated(adapter, offered_by(adapter))
    assert (list(generated.ways) if generated else []) == ways


@pytest.mark.parametrize(
    ("ways", "message"),
    [
        (Parent.ways[0], "must be a list"),
        (Parent.ways * 2, "one name"),
        ([Way("map", lambda cls, path: None)], "`map` cannot be called.*path"),
        ([Way("map", lambda cls, device_map, budgets: None)], "`map` cannot be called.*budgets"),
    ],
)
def test_a_mistake_in_the_ways_is_named(ways, message):
    with pytest.raises(Broken, match=message):
        Repertoire(type("Child", (Parent,), {"ways": ways})(), ())
