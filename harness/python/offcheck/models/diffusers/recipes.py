"""From a source to a recipe that is known to run."""

from contextlib import suppress
from pathlib import Path

import diffusers

from offcheck.importing import BadInput
from offcheck.models.diffusers.calls import PROMPTS, calls
from offcheck.models.diffusers.fitting import fitted
from offcheck.models.diffusers.inputs import guesses
from offcheck.models.diffusers.pipelines import small_pipeline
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
    cls = getattr(diffusers, architecture)

    def small() -> tuple[Json, Json]:
        return fitted(architecture, small_pipeline(architecture, components), calls(cls, full_size=False))

    if not full_size:
        return small()
    whole = calls(cls, full_size)
    # The small form, if there is one, shows cheaply whether the real one takes pictures.
    with suppress(Unbuildable):
        taken = {*small()[1], *PROMPTS}
        return {}, next((each for each in whole if each.keys() <= taken), whole[0])
    return {}, whole[0]


def _model(architecture: str, given: Json, full_size: bool) -> tuple[Json, Json]:
    cls = getattr(diffusers, architecture)
    usual = defaults(cls)
    real = usual | differing(given, usual)
    small = shrink(real)
    config = differing(small, usual)
    check_size(cls, config)
    # The small form shows cheaply which layout the real one takes.
    place = first_that_runs(architecture, config, guesses(cls, small))
    inputs = list(guesses(cls, real if full_size else small))[place]
    return {} if full_size else config, inputs
