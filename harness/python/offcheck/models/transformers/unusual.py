"""Inputs for the models that take more than text, an image or a sound."""

from offcheck.models.transformers.guesses import Guesses
from offcheck.wire import Json


def unusual_inputs(guesses: Guesses) -> Json | None:
    return None
