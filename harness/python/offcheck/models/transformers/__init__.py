"""The architectures of transformers, shrunk from their configurations."""

from offcheck.models.transformers.inputs import inputs_for
from offcheck.models.transformers.running import build, can_decode, decode, generate, load
from offcheck.models.transformers.search import inputs_at_full_size, recipe
from offcheck.models.transformers.sources import source_of, types

__all__ = [
    "build",
    "can_decode",
    "decode",
    "generate",
    "inputs_at_full_size",
    "inputs_for",
    "load",
    "recipe",
    "source_of",
    "types",
]
