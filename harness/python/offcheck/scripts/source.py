"""Finding a definition in Python source, and making a copy of it that stands alone."""

import ast
import copy
import inspect
import textwrap
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any

from offcheck.scripts.brief import Unscriptable


def _statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        yield from _statements(node.body + node.orelse) if isinstance(node, (ast.If, ast.Try)) else [node]


def _binds(node: ast.stmt, name: str) -> bool:
    match node:
        case ast.FunctionDef() | ast.ClassDef():
            return node.name == name
        case ast.ImportFrom():
            return any((each.asname or each.name) == name for each in node.names)
        case ast.Assign(targets=[ast.Name(id=target)]) | ast.AnnAssign(target=ast.Name(id=target)):
            return target == name
    return False


def _find(body: list[ast.stmt], owner: object, name: str) -> ast.stmt:
    found = [node for node in _statements(body) if _binds(node, name)]
    if len(found) > 1 and inspect.isfunction(function := inspect.unwrap(vars(owner)[name])):
        return ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    if len(found) != 1:
        raise Unscriptable(f"`{name}` has no single definition in {owner!r}")
    return found[0]


def definition(module: ModuleType, name: str) -> ast.stmt:
    return _find(ast.parse(inspect.getsource(module)).body, module, name)


def member(cls: type, name: str) -> ast.stmt:
    node: Any = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0]
    return _find(node.body, cls, name)


def class_of(name: str, base: str, body: list[ast.stmt]) -> ast.stmt:
    node: Any = ast.parse(f"class {name}({base}): pass").body[0]
    node.body = sorted(body, key=lambda each: isinstance(each, ast.FunctionDef)) or node.body
    return node  # type: ignore[no-any-return]


def submodule_imports(module: ModuleType, package: str) -> list[str]:
    """`import a.b` binds only `a`, but the code may rely on `b` having been loaded."""
    nodes = (node for node in ast.walk(ast.parse(inspect.getsource(module))) if isinstance(node, ast.Import))
    return [
        f"import {each.name}" for node in nodes for each in node.names if each.name.startswith(f"{package}.")
    ]


def attributes(node: ast.AST, of: Collection[str]) -> set[str]:
    """The attributes that the code takes from any of these expressions."""
    found = (each for each in ast.walk(node) if isinstance(each, ast.Attribute))
    return {each.attr for each in found if ast.unparse(each.value) in of}


def bare(node: ast.stmt) -> ast.stmt:
    """Without the annotations, which would need imports. Those of a class's fields stay, as text."""
    node = copy.deepcopy(node)
    fields = {field for each in ast.walk(node) if isinstance(each, ast.ClassDef) for field in each.body}

    class Strip(ast.NodeTransformer):
        def visit(self, node: Any) -> Any:
            if isinstance(node, ast.AnnAssign) and node.value and node not in fields:
                node = ast.Assign([node.target], node.value, lineno=0)
            elif isinstance(node, ast.AnnAssign):
                node.annotation = ast.Constant(ast.unparse(node.annotation))
            elif isinstance(node, ast.arg):
                node.annotation = None
            elif isinstance(node, ast.FunctionDef):
                node.returns = None
            return self.generic_visit(node)

    return Strip().visit(node)  # type: ignore[no-any-return]


def renamed(node: ast.stmt, names: dict[str, str]) -> ast.AST:
    """`names` may also have keys such as `module.function`."""

    class Rename(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            if isinstance(node, (ast.Name, ast.Attribute)) and ast.unparse(node) in names:
                return ast.Name(names[ast.unparse(node)], node.ctx)
            return self.generic_visit(node)

    if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
        node.name = names.get(node.name, node.name)
    return Rename().visit(node)
