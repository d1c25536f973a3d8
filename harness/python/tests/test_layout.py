"""The package's imports point one way."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import offcheck
import pytest

# A part imports only from those before it. "" is the package itself, which has the adapter's API.
LAYERS = [
    *("wire", "contract", "promises", "options", "ways", "adapter", "inheritance", "", "testing", "simcuda"),
    *("networks", "importing", "models", "adapters", "worker", "scripts", "templates"),
]


def imports_in(package):
    """For each module, the modules of the package that it imports, in functions too."""
    files = {}
    for file in package.rglob("*.py"):
        parts = file.relative_to(package.parent).with_suffix("").parts
        files[".".join(parts).removesuffix(".__init__")] = file, ".".join(parts[:-1])
    graph = {name: set() for name in files}
    for name, (file, parent) in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                graph[name] |= {each.name for each in node.names}
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), parent)
                named = (f"{base}.{each.name}" for each in node.names)
                graph[name] |= {each if each in files else base for each in named}
    return {name: imported & files.keys() for name, imported in graph.items()}


def upward(graph):
    def layer(name):
        return LAYERS.index((name + ".").split(".")[1])

    return [(name, other) for name in graph for other in graph[name] if layer(other) > layer(name)]


def test_imports_point_one_way():
    graph = imports_in(Path(offcheck.__file__).parent)
    assert "offcheck.adapter" in graph["offcheck.worker.loading"]
    graphlib.TopologicalSorter(graph).prepare()
    assert upward(graph) == []


def test_a_cycle_and_an_upward_import_are_seen(tmp_path):
    package = tmp_path / "offcheck"
    (package / "worker").mkdir(parents=True)
    (package / "wire.py").write_text("def late():\n    from offcheck.worker import serve")
    (package / "worker" / "serve.py").write_text("from ..wire import late")
    graph = imports_in(package)
    assert upward(graph) == [("offcheck.wire", "offcheck.worker.serve")]
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(graph).prepare()
