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
    TRACE.functions[-1]["received"] = _devices(x, other)
    return modulo(x + other)


def join_nested(arguments: list[Any]) -> Tensor:
    return join(arguments[0], arguments[1]["other"][0])


class Witness:
    """Notes where the graph's own tensors are, from `call_method` nodes that no library wraps."""

    def given(self, x: Tensor, y: Tensor) -> None:
        TRACE.functions.append({"given": _devices(x, y), "received": [], "after": []})

    def after(self, x: Tensor, y: Tensor) -> None:
        TRACE.functions[-1]["after"] = _devices(x, y)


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
    graph = fx.Graph()
    x = graph.placeholder("x")
    witness = graph.get_attr(_WITNESS)
    for path, callee in callees(module, program.calls):
        if program_of(callee).keyword:
            y = graph.call_module(path, (), {"x": x})
        else:
            y = graph.call_module(path, (x,))
        graph.call_method("given", (witness, x, y))
        joined = _join_node(graph, program.join, x, y)
        graph.call_method("after", (witness, x, y))
        x = joined
    graph.output(x)
    module.graph = graph
    return module


def _join_node(graph: fx.Graph, style: str, x: fx.Node, y: fx.Node) -> fx.Node:
    if style == "nested":
        return graph.call_function(join_nested, ([x, {"other": (y,)}],))
    if style == "keyword":
        return graph.call_function(join, (x,), {"other": y})
    return graph.call_function(join, (x, y))


def is_rewritten(module: Graph) -> bool:
    """Whether a library has put a function of its own into the graph."""
    nodes = module.graph.nodes
    return any(node.op == "call_function" and node.target not in (join, join_nested) for node in nodes)
