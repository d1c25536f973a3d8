"""Whether this machine computes alike with a weight that is mapped from a file, and with the twin's."""

from functools import cache
from itertools import product

import torch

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
