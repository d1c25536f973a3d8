"""What holds the one tensor that passes between modules."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from offcheck.networks.values import UnusableResult


class Packed(NamedTuple):
    x: Tensor


PACK: dict[str, Callable[[Tensor], object]] = {
    "tensor": lambda x: x,
    "tuple": lambda x: (x,),
    "list": lambda x: [x],
    "dict": lambda x: {"x": x},
    "namedtuple": Packed,
    "defaultdict": lambda x: defaultdict[str, object](list, x=x),
}
_NAMES = {type(pack(Tensor())): name for name, pack in PACK.items()}


def container_of(packed: object) -> str | None:
    """The container's name, if it is exactly one of the known types."""
    return _NAMES.get(type(packed))


def unpack(packed: object) -> Tensor:
    """Takes the tensor out of any container, so that a changed type is reported and not a crash."""
    if isinstance(packed, Tensor):
        return packed
    if isinstance(packed, Mapping) and "x" in packed:
        return unpack(packed["x"])
    if isinstance(packed, (tuple, list)) and len(packed) == 1:
        return unpack(packed[0])
    raise UnusableResult(f"a {type(packed).__name__} without the tensor was passed between modules")
