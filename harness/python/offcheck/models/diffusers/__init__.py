"""The models and pipelines of diffusers, made small."""

from offcheck.models.diffusers.building import build, load
from offcheck.models.diffusers.recipes import recipe
from offcheck.models.diffusers.sources import owns, source_of, types

__all__ = ["build", "load", "owns", "recipe", "source_of", "types"]
