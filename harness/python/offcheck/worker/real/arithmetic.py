"""Having both sides compute alike, though their weights lie otherwise in memory."""

from functools import cache
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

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
