"""Traced graphs, whose only `call_function` nodes are the free functions that join two tensors."""

from copy import deepcopy
from typing import Any

from torch import Tensor, fx, nn

from offcheck.networks.modules import PROGRAM, Program, callees, modulo, program_of
from offcheck.networks.trace import TRACE
from offcheck.networks.values import encode_device

_WITNESS = "_offcheck_witness"


def _devices(*tensors: Tensor) -> list[str]:
    return [encode_device(tensor.device) for tensor in tensors]


def join(x: Tensor, other: Tensor) -> Tensor:
    Witness.note("received", x, other)
    return modulo(x + other)


def join_nested(arguments: list[Any]) -> Tensor:
    return join(arguments[0], arguments[1]["other"][0])


class Witness:
    """Notes where the graph's own tensors are.

    Its nodes take one tensor each, so a library that aligns method nodes finds nothing to move in them.
    """

    @staticmethod
    def note(when: str, *tensors: Tensor) -> None:
        # A library may drop our nodes as dead code, which leaves nothing to add to.
        if TRACE.functions and len(TRACE.functions[-1][when]) < 2:
            TRACE.functions[-1][when] += _devices(*tensors)

    def first(self, x: Tensor) -> None:
        TRACE.functions.append({"given": _devices(x), "received": [], "after": []})

    def second(self, y: Tensor) -> None:
        self.note("given", y)

    def summed(self, total: Tensor) -> Tensor:
        self.note("received", total, total)
        return modulo(total)

    def after(self, tensor: Tensor) -> None:
        self.note("after", tensor)


class Graph(fx.GraphModule):
    def __deepcopy__(self, memo: dict[int, Any]) -> "Graph":
        # The inherited copy keeps only what nodes name, and turns lists into bare modules.
        copy = memo[id(self)] = Graph(nn.Module(), fx.Graph(), type(self).__name__)
        vars(copy).update(deepcopy(vars(self), memo))
        copy.graph = copy._graph
        return copy


def build_graph(class_name: str, program: Program, children: dict[str, nn.Module | None]) -> Graph:
    module = Graph(nn.Module(), fx.Graph(), class_name)
    module._modules.update(children)
    vars(module).update({PROGRAM: program, _WITNESS: Witness()})
    trace(module, program.join)
    return module


def trace(module: Graph, style: str) -> None:
    """Gives the module its nodes. `style` is a `Join` or a `NodeStyle` of the protocol."""
    graph, program = fx.Graph(), program_of(module)
    x = graph.placeholder("x")
    witness = graph.get_attr(_WITNESS)
    for path, callee in callees(module, program.calls):
        if program_of(callee).keyword:
            y = graph.call_module(path, (), {"x": x})
        else:
            y = graph.call_module(path, (x,))
        graph.call_method("first", (witness, x))
        graph.call_method("second", (witness, y))
        joined = _join_node(graph, style, x, y)
        if style == "method":
            joined = graph.call_method("summed", (witness, joined))
        graph.call_method("after", (witness, x))
        graph.call_method("after", (witness, y))
        x = joined
    graph.output(x)
    module.graph = graph


def _join_node(graph: fx.Graph, style: str, x: fx.Node, y: fx.Node) -> fx.Node:
    if style == "nested":
        return graph.call_function(join_nested, ([x, {"other": (y,)}],))
    if style == "method":
        return graph.call_method("add", (x, y))
    if style == "keywords":
        return graph.call_function(join, (), {"x": x, "other": y})
    if style == "keyword":
        return graph.call_function(join, (x,), {"other": y})
    return graph.call_function(join, (x, y))


def is_rewritten(module: Graph) -> bool:
    """Whether a library has put a function of its own into the graph."""
    nodes = module.graph.nodes
    return any(node.op == "call_function" and node.target not in (join, join_nested) for node in nodes)
