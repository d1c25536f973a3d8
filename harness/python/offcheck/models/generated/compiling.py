"""The ways to compile a generated model, with a backend that only counts."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from offcheck.models.steps import edited

COMPILED_BLOCKS: list[int] = []


def counting(graph: Any, example_inputs: Any) -> Any:
    # Only a block takes a sine, once, however a hook breaks up its graph.
    blocks = sum(node.target == "sin" for node in graph.graph.nodes)

    def run(*inputs: Any) -> Any:
        COMPILED_BLOCKS.append(blocks)
        return graph(*inputs)

    return run


def counted_forward(model: Any, inputs: Mapping[str, Any]) -> Any:
    COMPILED_BLOCKS.clear()
    # Each hooked layer can cost a recompilation, and beyond its limit torch stops compiling.
    with torch._dynamo.config.patch(recompile_limit=64):
        return {"result": model(**inputs), "compiled blocks": sum(COMPILED_BLOCKS)}


def on_net(model: Any, change: Callable[[Any], Any]) -> Any:
    """Of a pipeline, the first model is compiled."""
    torch.compiler.reset()
    if isinstance(model, nn.Module):
        return edited(model, change(model))
    model.first = edited(model.first, change(model.first))
    return model


def compile_whole(model: Any) -> Any:
    return on_net(model, lambda net: torch.compile(net, backend=counting))


def compile_fullgraph(model: Any) -> Any:
    return on_net(model, lambda net: torch.compile(net, backend=counting, fullgraph=True))


def compile_in_place(model: Any) -> Any:
    return on_net(model, lambda net: net.compile(backend=counting))


def compile_forward(model: Any) -> Any:
    return on_net(model, lambda net: setattr(net, "forward", torch.compile(net.forward, backend=counting)))


def compile_blocks(model: Any) -> Any:
    def change(net: Any) -> None:
        for index, block in enumerate(net.blocks):
            net.blocks[index] = torch.compile(block, backend=counting)

    return on_net(model, change)


def compile_blocks_in_place(model: Any) -> Any:
    def change(net: Any) -> None:
        for block in net.blocks:
            block.compile(backend=counting)

    return on_net(model, change)
