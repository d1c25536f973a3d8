"""Rewriting an adapter's functions in memory, so that each call, lookup and assignment passes the tape."""

import ast
import builtins
import inspect
import sys
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType
from typing import Any

from offcheck.adapter import Adapter
from offcheck.worker.loading import BUILT_IN_PACKAGE

_TAPE = "_offcheck_tape"
_NEED_THEIR_FRAME = ("super", "locals", "globals")


def instrument(
    adapter: Adapter, tape: object, modules: Collection[str] = (), but: Collection[object] = ()
) -> set[CodeType]:
    """Rewrites the adapter's methods, the helpers of the built-in adapters, and the functions of `modules`.

    Returns their new code. Any other function stays as it is, and so counts as part of the library.
    """
    vars(builtins)[_TAPE] = tape
    helpers = [it for name, it in sys.modules.items() if name.startswith(BUILT_IN_PACKAGE) or name in modules]
    compiled: dict[str, list[CodeType]] = {}
    traced: set[CodeType] = set()
    owners: list[Any] = [*type(adapter).__mro__, *helpers]
    for owner in owners:
        for member in vars(owner).values():
            function = inspect.unwrap(member) if isinstance(owner, type) and callable(member) else member
            if not isinstance(function, FunctionType) or function.__code__ in traced or function in but:
                continue
            old, home = function.__code__, function.__module__
            if home != getattr(owner, "__module__", owner.__name__) or hasattr(function, "__wrapped__"):
                continue
            if home not in compiled:
                tree = _Rewriter().visit(ast.parse(inspect.getsource(sys.modules[home])))
                code = compile(ast.fix_missing_locations(tree), old.co_filename, "exec")
                compiled[home] = list(_within(code))
            for new in compiled[home]:
                if (new.co_qualname, new.co_firstlineno) == (old.co_qualname, old.co_firstlineno):
                    function.__code__ = new
                    traced.update(_within(new))
    return traced


def _within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _within(constant)


def _tape(method: str, *arguments: ast.expr) -> ast.expr:
    return ast.Call(ast.Attribute(ast.Name(_TAPE, ast.Load()), method, ast.Load()), list(arguments), [])


class _Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._usage: dict[ast.expr | None, str] = {}

    def visit_Expr(self, node: ast.Expr | ast.Return) -> ast.AST:
        self._usage[node.value] = "dropped" if isinstance(node, ast.Expr) else "returned"
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        callee, usage = node.func, ast.Constant(self._usage.get(node, "used"))
        if isinstance(callee, ast.Name) and callee.id in _NEED_THEIR_FRAME:
            return node
        node.args = [self.visit(each) for each in node.args]
        node.keywords = [self.visit(each) for each in node.keywords]
        # Python may mangle a name that starts with two underscores, so that one stays an attribute.
        if isinstance(callee, ast.Attribute) and not callee.attr.startswith("__"):
            node.func = _tape("method", self.visit(callee.value), ast.Constant(callee.attr), usage)
        else:
            node.func = _tape("function", self.visit(callee), usage)
        return node

    def visit_Attribute(self, node: ast.Attribute | ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        node.value = _tape("on", node.value)
        return node

    def visit_withitem(self, node: ast.withitem) -> ast.AST:
        node.context_expr = _tape("entering", self.visit(node.context_expr))
        return node

    def visit_match_case(self, node: ast.match_case) -> ast.AST:
        node.body = [self.visit(each) for each in node.body]
        return node

    visit_Return = visit_Expr
    visit_Subscript = visit_Attribute
