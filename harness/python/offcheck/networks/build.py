"""From the protocol's `Tree` to an `nn.Module`."""

import torch
from torch import Tensor, nn

from offcheck.networks.graph import build_graph
from offcheck.networks.modules import PROGRAM, WIDTH, Conv1d, Embedding, Linear, Program, block_class
from offcheck.networks.values import create
from offcheck.networks.wrappers import wrap
from offcheck.wire import Json

CONTAINERS: dict[str, type[nn.Module]] = {
    "sequential": nn.Sequential,
    "module-list": nn.ModuleList,
    "module-dict": nn.ModuleDict,
    "parameter-list": nn.ParameterList,
}
# Layers take their settings from these. Their constructors would allocate and initialise weights.
_TEMPLATES: dict[str, nn.Module] = {
    "linear": Linear(WIDTH, WIDTH),
    "embedding": Embedding(WIDTH, WIDTH),
    "conv1d": Conv1d(WIDTH, WIDTH, 1),
}


def build(tree: Json, device: torch.device) -> nn.Module:
    """Returns the root. Only the modules refer to the tensors, so a library can free them."""
    specs = tree["modules"]
    parameters = {slot["tensor"] for spec in specs for slot in spec["slots"] if slot["role"] == "parameter"}
    tensors = [create(spec, device, index in parameters) for index, spec in enumerate(tree["tensors"])]
    return _module(0, specs, tensors, {})


def _module(index: int, specs: list[Json], tensors: list[Tensor], built: dict[int, nn.Module]) -> nn.Module:
    if index not in built:
        spec = specs[index]
        children = {
            child["name"]: None
            if child["module"] is None
            else _module(child["module"], specs, tensors, built)
            for child in spec["children"]
        }
        built[index] = _without_tensors(spec, children)
        _register(built[index], spec["slots"], tensors)
    return built[index]


def _without_tensors(spec: Json, children: dict[str, nn.Module | None]) -> nn.Module:
    kind = spec["kind"]
    if kind in ("data-parallel", "compiled"):
        (inner,) = (child for child in children.values() if child is not None)
        return wrap(inner, kind)
    folded = [slot["name"] for slot in spec["slots"] if slot["folded"]]
    program = Program(id=spec["id"], folded=folded, **spec["program"])
    if kind == "graph":
        return build_graph(spec["class"], program, children)
    if kind in CONTAINERS:
        module = CONTAINERS[kind]()
    else:
        module = block_class(spec["class"])() if kind == "block" else _layer(_TEMPLATES[kind])
        vars(module)[PROGRAM] = program
    module._modules.update(children)
    return module


def _layer(template: nn.Module) -> nn.Module:
    layer = object.__new__(type(template))
    vars(layer).update(vars(template))
    nn.Module.__init__(layer)
    return layer


def _register(module: nn.Module, slots: list[Json], tensors: list[Tensor]) -> None:
    for slot in slots:
        tensor = None if slot["tensor"] is None else tensors[slot["tensor"]]
        if slot["role"] == "parameter":
            assert tensor is None or isinstance(tensor, nn.Parameter)
            module._parameters[slot["name"]] = tensor
        else:
            module._buffers[slot["name"]] = tensor
            if slot["role"] == "non-persistent":
                module._non_persistent_buffers_set.add(slot["name"])
    if isinstance(module, nn.ParameterList):
        module._size = len(slots)
    elif isinstance(module, (Linear, Conv1d)) and "bias" not in module._buffers:
        module._parameters.setdefault("bias", None)
