"""Having both sides compute alike, though their tensors lie otherwise in memory, or on other devices."""

from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

UNEVEN = (
    "this machine's matrix products depend on where a weight lies in memory, so nothing can be compared "
    "bit for bit. With MKL, set MKL_CBWR to AUTO or COMPATIBLE"
)


@cache
def is_even() -> bool:
    """A weight in a file is not aligned as a new tensor is, and some kernels then sum in another order."""
    generator = torch.Generator().manual_seed(0)
    for dtype, rows, width in product((torch.float32, torch.bfloat16, torch.float16), (1, 8), (32, 50)):
        x, weight = (torch.randn(each, width, generator=generator).to(dtype) for each in (rows, width))
        for offset in (1, 2, 4):
            shifted = weight.new_empty(weight.numel() + offset)[offset:].view_as(weight).copy_(weight)
            if not (torch.equal(x @ weight.T, x @ shifted.T) and torch.equal(x @ weight, x @ shifted)):
                return False
    return True


def has_odd_strides(root: nn.Module) -> bool:
    """Whether a tensor is transposed or channels-last, say. A file gives such a one back row by row."""
    dense = (each for each in (*root.parameters(), *root.buffers()) if _is_dense(each))
    return any(each.stride() != torch.empty(each.shape, device="meta").stride() for each in dense)


def _is_dense(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_nested


class RowByRow(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Gives the kernels that sum their operands row by row, as strides decide the order of a sum.

    The model keeps its strides, and so does all that a library does with them.
    """

    SUMMING = frozenset(
        (
            *("mm", "addmm", "bmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "_grouped_mm", "_trilinear"),
            *("convolution", "sum", "mean", "var", "std", "var_mean", "linalg_vector_norm", "_softmax"),
        )
    )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ in self.SUMMING:
            args = [it.clone(memory_format=torch.contiguous_format) if _is_dense(it) else it for it in args]
        return func(*args, **(kwargs or {}))


class OnAccelerator(TorchDispatchMode):
    """Has a real GPU do the host's arithmetic too, since the two round differently.

    With inputs or weights on the host, a model may compute there what its twin computes on the GPU.
    """

    ROUNDING = RowByRow.SUMMING | {
        "cumsum",
        "cumprod",
        "_log_softmax",
        "native_layer_norm",
        "native_group_norm",
    }

    def __init__(self, device: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device
        self.used = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [it for it in tree_leaves((args, kwargs)) if isinstance(it, Tensor)]
        if (
            not (self._rounds(func, tensors) and all(_is_dense(it) and it.is_cpu for it in tensors))
            or "out" in kwargs
        ):
            return func(*args, **kwargs)
        self.used = True
        moved, named = tree_map_only(Tensor, lambda it: it.to(self._device), (args, kwargs))
        result = tree_map_only(Tensor, Tensor.cpu, func(*moved, **named))
        return args[0].copy_(result) if func._schema.is_mutable else result

    def _rounds(self, func: Any, tensors: list[Tensor]) -> bool:
        name = func.overloadpacket.__name__
        computes = name in self.ROUNDING or (torch.Tag.pointwise in func.tags and name != "clone")
        return computes and any(it.is_floating_point() or it.is_complex() for it in tensors)
