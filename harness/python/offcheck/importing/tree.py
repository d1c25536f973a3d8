"""Describing a model as a case: the same names, ties and dtypes, with tiny tensors."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor, nn

from offcheck.importing import BadInput, note
from offcheck.networks.modules import WIDTH
from offcheck.networks.values import DTYPE_NAMES

Spec = dict[str, Any]

LAYERS: dict[type, tuple[str, dict[str, list[int]]]] = {
    nn.Linear: ("linear", {"weight": [WIDTH, WIDTH], "bias": [WIDTH]}),
    nn.Embedding: ("embedding", {"weight": [WIDTH, WIDTH]}),
    nn.Conv1d: ("conv1d", {"weight": [WIDTH, WIDTH, 1], "bias": [WIDTH]}),
}
UNCALLABLE: dict[type, str] = {
    nn.ModuleList: "module-list",
    nn.ModuleDict: "module-dict",
    nn.ParameterList: "parameter-list",
}
COMPUTING = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


@dataclass
class Slot:
    path: str
    role: str
    tensor: Tensor | None
    layer_shape: list[int] | None
    """The shape that it has in any case, if it is a layer's weight or bias."""


def names(model: nn.Module) -> set[str]:
    """Every path to a module or a tensor."""
    modules = model.named_modules(remove_duplicate=False)
    parameters = model.named_parameters(remove_duplicate=False)
    return {name for name, _ in (*modules, *parameters, *model.named_buffers(remove_duplicate=False))}


def describe(model: nn.Module) -> Spec:
    """Returns a case without steps."""
    counts = Counter(parameter.dtype for parameter in model.parameters() if parameter.dtype in COMPUTING)
    dtype = counts.most_common(1)[0][0] if counts else torch.float32
    walk = _Walk(dtype)
    walk.visit("", model)
    for odd in {slot.tensor.dtype for slot in walk.slots if slot.tensor is not None} - DTYPE_NAMES.keys():
        note(f"a case has no {odd}, so those tensors are {_dtype(odd)}")
    ties = _ties(walk.slots)
    # A tensor that is tied to a layer's must shrink to the same shape.
    shapes = {
        slot.path: other.layer_shape for tie in ties for slot in tie for other in tie if other.layer_shape
    }
    tensors = [_tensor(slot, shapes.get(slot.path), dtype) for slot in walk.slots]
    return {
        "dtype": DTYPE_NAMES[dtype],
        "modules": walk.modules,
        "tensors": [spec for spec in tensors if len(spec) > 1],
        "ties": [[slot.path for slot in tie] for tie in ties],
    }


class _Walk:
    """Lists the modules in declaration order, and the tensors under each module's first name."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.modules: list[Spec] = []
        self.slots: list[Slot] = []
        self.first_paths: dict[int, str] = {}

    def visit(self, path: str, module: nn.Module | None) -> None:
        if module is None:
            self.modules.append({"path": path, "none": True})
        elif (first := self.first_paths.setdefault(id(module), path)) != path:
            self.modules.append({"path": path, "same_as": first})
        else:
            prefix = f"{path}." if path else ""
            layer = self.layer(module)
            self.modules.append({"path": path, **_kind(module, layer is not None, is_root=not path)})
            for name, role, tensor in _own_tensors(module):
                self.slots.append(Slot(prefix + name, role, tensor, (layer or {}).get(name)))
            for name, child in module._modules.items():
                self.visit(prefix + name, child)

    def layer(self, module: nn.Module) -> dict[str, list[int]] | None:
        """The shapes of its weight and bias, if it is a layer just as a case's would be."""
        if type(module) not in LAYERS or module._modules or module._parameters.get("weight") is None:
            return None
        shapes = LAYERS[type(module)][1]
        for name, shape in shapes.items():
            tensor = module._parameters.get(name)
            unlike = tensor is not None and (tensor.dtype != self.dtype or tensor.dim() != len(shape))
            if unlike or name in module._buffers:
                return None
        return shapes


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, str, Tensor | None]]:
    for name, parameter in module._parameters.items():
        yield name, "parameter", parameter
    for name, buffer in module._buffers.items():
        yield name, "non-persistent" if name in module._non_persistent_buffers_set else "buffer", buffer


def _kind(module: nn.Module, is_layer: bool, is_root: bool) -> Spec:
    exact = type(module)
    if is_layer:
        has_bias = exact is nn.Embedding or module._parameters.get("bias") is not None
        return {"kind": LAYERS[exact][0], "bias": has_bias}
    # A case calls its root, and a Sequential all of its children.
    if exact in UNCALLABLE and not is_root and not (exact is nn.ParameterList and module._modules):
        return {"kind": UNCALLABLE[exact]}
    children = module._modules.values()
    if exact is nn.Sequential and all(
        child is not None and type(child) not in UNCALLABLE for child in children
    ):
        return {"kind": "sequential"}
    return {"class": re.sub(r"\W", "_", exact.__name__, flags=re.ASCII)}


def _ties(slots: list[Slot]) -> list[list[Slot]]:
    groups: dict[Hashable, dict[str, list[Slot]]] = defaultdict(lambda: defaultdict(list))
    for slot in slots:
        if slot.tensor is not None:
            groups[_identity(slot.path, slot.tensor)][slot.role].append(slot)
    for roles in groups.values():
        if len(roles) > 1:
            paths = " and ".join(f"`{same[0].path}`" for same in roles.values())
            note(f"a tie in a case has one role, so {paths} are not tied")
    return [same for roles in groups.values() for same in roles.values() if len(same) > 1]


def _identity(path: str, tensor: Tensor) -> Hashable:
    """Equal for two parameters made from one tensor too. Meta tensors have no address to go by."""
    if isinstance(tensor, (nn.UninitializedParameter, nn.UninitializedBuffer)):
        raise BadInput(f"`{path}` is lazy: run the model once before returning it")
    if tensor.layout != torch.strided:
        return id(tensor)
    storage = tensor.untyped_storage()._cdata
    return storage, tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.dtype


def _tensor(slot: Slot, tied_shape: list[int] | None, dtype: torch.dtype) -> Spec:
    """Only what differs from the defaults, which for a layer's own tensor is mostly nothing."""
    spec: Spec = {"path": slot.path}
    tensor = slot.tensor
    if tensor is None:
        return spec if slot.layer_shape else {**spec, "role": slot.role, "none": True}
    if not slot.layer_shape:
        spec |= {"role": slot.role, "shape": tied_shape or _shrunk(tensor.shape)}
        if tensor.dtype != dtype:
            spec["dtype"] = _dtype(tensor.dtype)
    if slot.role == "parameter" and tensor.is_floating_point() and not tensor.requires_grad:
        spec["frozen"] = True
    if tensor.layout == torch.strided and tensor.dim() > 1 and not tensor.is_contiguous():
        spec["contiguous"] = False
    return spec


def _shrunk(shape: torch.Size) -> list[int]:
    """The same number of dimensions, with no more elements than a layer's weight."""
    sizes = [min(size, WIDTH) for size in shape]
    while prod(sizes) > WIDTH * WIDTH:
        sizes[sizes.index(max(sizes))] //= 2
    return sizes


def _dtype(dtype: torch.dtype) -> str:
    """The name of a case's dtype, or of the one most like it."""
    if dtype in DTYPE_NAMES:
        return DTYPE_NAMES[dtype]
    if dtype.is_complex:
        return "f64"
    if dtype.is_floating_point:
        return "fp8"
    return "int8" if dtype.itemsize == 1 else "int64"
