"""The architectures of transformers, shrunk from their configurations."""

from offcheck.models.transformers.inputs import inputs_for
from offcheck.models.transformers.running import assist, build, can_decode, decode, generate, load
from offcheck.models.transformers.saving import write_checkpoint
from offcheck.models.transformers.search import inputs_at_full_size, recipe, skeleton
from offcheck.models.transformers.sources import source_of, types

__all__ = [
    "assist",
    "build",
    "can_decode",
    "decode",
    "generate",
    "inputs_at_full_size",
    "inputs_for",
    "load",
    "recipe",
    "skeleton",
    "source_of",
    "types",
    "write_checkpoint",
]
