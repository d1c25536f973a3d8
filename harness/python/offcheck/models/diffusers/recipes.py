"""From a source to a recipe that is known to run."""

from pathlib import Path

import diffusers

from offcheck.importing import BadInput
from offcheck.models.diffusers.inputs import guesses
from offcheck.models.diffusers.pipelines import calls, small_pipeline
from offcheck.models.diffusers.shrinking import defaults, differing, shrink
from offcheck.models.diffusers.sources import is_a, read
from offcheck.models.diffusers.trial import check_size, first_that_runs
from offcheck.models.recipe import Recipe, Unbuildable
from offcheck.wire import Json


def recipe(source: str, full_size: bool, retie: bool) -> Recipe:
    if full_size and (source.startswith("type:") or Path(source).is_file()):
        raise BadInput(f"{source} has no weights: at full size, give a hub id or a folder")
    architecture, given = read(source)
    if retie:
        raise Unbuildable("no ties to change: diffusers has no setting that ties weights")
    find = _pipeline if is_a(architecture, diffusers.DiffusionPipeline) else _model
    config, inputs = find(architecture, given, full_size)
    return Recipe("diffusers", architecture, config, inputs, weights=source if full_size else None)


def _pipeline(architecture: str, components: Json, full_size: bool) -> tuple[Json, Json]:
    inputs = calls(architecture, full_size)
    if full_size:
        return {}, inputs[0]
    config = small_pipeline(architecture, components)
    return config, inputs[first_that_runs(architecture, config, inputs)]


def _model(architecture: str, given: Json, full_size: bool) -> tuple[Json, Json]:
    cls = getattr(diffusers, architecture)
    usual = defaults(cls)
    real = usual | differing(given, usual)
    small = shrink(real)
    config = differing(small, usual)
    check_size(architecture, config, cls)
    # The small form shows cheaply which layout the real one takes.
    place = first_that_runs(architecture, config, guesses(cls, small))
    inputs = list(guesses(cls, real if full_size else small))[place]
    return {} if full_size else config, inputs
