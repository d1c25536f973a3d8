"""Layers and blocks, and the forward pass that the protocol defines for them.

All of a module's work is in its `forward`, so that it happens inside the library's hooks. The classes
have no other attribute of ours than `PROGRAM`, which could hide a child or tensor of the same name.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from offcheck.networks.containers import PACK, container_of, unpack
from offcheck.networks.trace import TRACE
from offcheck.networks.values import encode_device

WIDTH = 8
MODULUS = 13
PROGRAM = "_offcheck_program"
MISPLACED = "but the module's input is on"
TENSOR_MARK = "+"
"""In a block's `calls`, this comes before the name of a tensor that it adds there."""


@dataclass
class Program:
    """The protocol's `Program`, with what else a module must remember through a deep copy."""

    id: int = -1
    calls: list[str] | None = None
    reads: list[str] = field(default_factory=list)
    residual: bool = False
    join: str = "positional"
    io: str = "tensor"
    keyword: bool = False
    reentrant: bool = False
    folded: list[str] = field(default_factory=list)
    user_hooks: list[int] = field(default_factory=list)
    earlier_calls: list[list[str] | None] = field(default_factory=list)
    """What `calls` was before each `set-calls`."""


def program_of(module: nn.Module) -> Program:
    # Not getattr: a compiled wrapper would answer with the program of what it wraps.
    return vars(module).get(PROGRAM) or Program()


def move(module: nn.Module, device: str) -> None:
    """As `module.to(device)`, but tied buffers stay tied."""
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.data = tensor.data.to(device)


def modulo(total: Tensor) -> Tensor:
    """Reduces a fresh sum in place. The remainder of -13.0 is -0.0, which adding zero makes 0.0."""
    return total.remainder_(MODULUS).add_(0)


def fold(tensor: Tensor) -> Tensor:
    flat = tensor.flatten().float()
    # Three strided sums, as a tensor of coefficients would take as much memory as the weight.
    total = flat[0::3].sum(0, keepdim=True)
    return modulo(total.add_(flat[1::3].sum(), alpha=2).add_(flat[2::3].sum(), alpha=3))


def call(module: nn.Module, x: Tensor) -> object:
    """Calls a module as its program asks to be called."""
    program = program_of(module)
    packed = PACK[program.io](x)
    return module(x=packed) if program.keyword else module(packed)


def callees(module: nn.Module, names: list[str] | None) -> Iterator[tuple[str, nn.Module]]:
    """What calling these children comes to, by relative path: a list or dict stands for its children."""
    for name in list(module._modules) if names is None else names:
        child = _descend(module, name)
        if isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            yield from ((f"{name}.{path}", callee) for path, callee in callees(child, None))
        elif child is not None and not isinstance(child, nn.ParameterList):
            yield name, child


def _descend(module: nn.Module, path: str) -> nn.Module | None:
    name, _, rest = path.partition(".")
    child = module._modules.get(name)
    return _descend(child, rest) if rest and child is not None else child


def _enter(module: nn.Module, packed: object) -> tuple[Program, Tensor]:
    program = program_of(module)
    x = unpack(packed)
    TRACE.call(program.id, encode_device(x.device), container_of(packed))
    for name in program.folded:
        if (tensor := _own(module, name, x.device)) is not None:
            x = modulo(x + fold(tensor).to(x.dtype))
    for path in program.reads:
        found: object = module
        for name in path.split("."):
            found = getattr(found, name, None)
        if isinstance(found, Tensor):
            TRACE.use(module, path, found)
            x = modulo(x + fold(found).to(x.device, x.dtype))
    return program, x


def _leave(layer: nn.Module, program: Program, y: Tensor) -> object:
    TRACE.reentered = program.reentrant and not TRACE.reentered
    return call(layer, y) if TRACE.reentered else PACK[program.io](y)


def _own(module: nn.Module, name: str, device: torch.device) -> Tensor | None:
    tensor = getattr(module, name, None)
    if not isinstance(tensor, Tensor):
        return None
    # Given a meta weight, some kernels raise and others return uninitialised memory.
    if tensor.device != device:
        raise RuntimeError(f"`{name}` is on {tensor.device}, {MISPLACED} {device}")
    TRACE.use(module, name, tensor)
    return tensor


def _weight(module: nn.Module, x: Tensor) -> Tensor:
    weight = _own(module, "weight", x.device)
    if weight is None:
        raise RuntimeError("the layer has no weight")
    return weight


class Linear(nn.Linear):
    def forward(self, x: Any) -> Any:
        program, x = _enter(self, x)
        return _leave(
            self, program, modulo(functional.linear(x, _weight(self, x), _own(self, "bias", x.device)))
        )


class Embedding(nn.Embedding):
    def forward(self, x: Any) -> Any:
        program, x = _enter(self, x)
        rows = functional.embedding(x.to(torch.int64) % WIDTH, _weight(self, x))
        return _leave(self, program, modulo(rows.sum(1)))


class Conv1d(nn.Conv1d):
    def forward(self, x: Any) -> Any:
        program, x = _enter(self, x)
        y = functional.conv1d(x.unsqueeze(-1), _weight(self, x), _own(self, "bias", x.device))
        return _leave(self, program, modulo(y.squeeze(-1)))


class Block(nn.Module):
    def forward(self, x: Any) -> Any:
        program, x = _enter(self, x)
        device = x.device
        for entry in list(self._modules) if program.calls is None else program.calls:
            name = entry.removeprefix(TENSOR_MARK)
            if name != entry and name in program.folded and (own := _own(self, name, device)) is not None:
                x = modulo(x + fold(own).to(x.device, x.dtype))
                del own
            for _, callee in callees(self, [entry]):
                y = unpack(call(callee, x))
                x = modulo(x.to(y.device) + y) if program.residual else y
                del y
        return PACK[program.io](x)


@lru_cache(maxsize=256)
def block_class(name: str) -> type[Block]:
    return type(name, (Block,), {"__module__": __name__})


@dataclass(frozen=True)
class ShiftHook:
    """A hook of the user's: it adds to the input, and leaves it in the container that it came in."""

    number: int
    shift: int

    def __call__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        TRACE.hooks.append(self.number)
        packed = args[0] if args else kwargs["x"]
        shifted = PACK[container_of(packed) or "tensor"](modulo(unpack(packed) + self.shift % MODULUS))
        return ((shifted, *args[1:]), kwargs) if args else (args, {**kwargs, "x": shifted})
