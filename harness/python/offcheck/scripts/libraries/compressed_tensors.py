"""The calls of `offcheck.adapters.compressed_tensors`, for the API that this release has."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING or find_spec("compressed_tensors.offload"):
    from offcheck.scripts.libraries.compressed_tensors_caches import CompressedTensors
else:
    from offcheck.scripts.libraries.compressed_tensors_hooks import CompressedTensors

__all__ = ["CompressedTensors"]
