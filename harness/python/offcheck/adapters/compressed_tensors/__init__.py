"""compressed-tensors has had two offloading APIs, and the release decides."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

# Earlier ones have no call that offloads a model.
SUPPORTED_RELEASES = {"compressed-tensors": ">=0.10.0"}

if TYPE_CHECKING or find_spec("compressed_tensors.offload"):
    from offcheck.adapters.compressed_tensors.caches import CompressedTensors
else:
    from offcheck.adapters.compressed_tensors.hooks import CompressedTensors

__all__ = ["CompressedTensors"]
