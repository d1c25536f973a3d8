"""compressed-tensors, from release 0.10.1. It has had two offloading APIs, and the release decides."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING or find_spec("compressed_tensors.offload"):
    from offcheck.adapters.compressed_tensors.caches import CompressedTensors
else:
    from offcheck.adapters.compressed_tensors.hooks import CompressedTensors

__all__ = ["CompressedTensors"]
