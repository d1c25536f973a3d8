"""compressed-tensors, from release 0.10.1. It has had two offloading APIs, and the release decides."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

import compressed_tensors

# Releases between the two ship the new package unfinished, beside the helpers that they use.
_HAS_CACHES = find_spec("compressed_tensors.offload") is not None and not hasattr(
    compressed_tensors.utils, "offloaded_dispatch"
)

if TYPE_CHECKING or _HAS_CACHES:
    from offcheck.adapters.compressed_tensors_caches import CompressedTensors
else:
    from offcheck.adapters.compressed_tensors_hooks import CompressedTensors

__all__ = ["CompressedTensors"]
