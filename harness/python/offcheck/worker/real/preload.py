"""Pays once, before the first fork, for what transformers sets up when it first loads a model."""

import tempfile
from contextlib import suppress
from importlib.util import find_spec

import torch

from offcheck.models import specimen
from offcheck.models.steps import moved


@torch.no_grad()
def preload() -> None:
    if find_spec("transformers") is None:
        return
    # Whatever fails here fails again in a fork, where it is reported.
    with suppress(Exception), tempfile.TemporaryDirectory() as folder:
        library = specimen.library("transformers")
        small = specimen.specimen_of(library.recipe("type:llama", False, False), folder, loads=True)
        library.generate(small.plain(torch.float32), moved(small.inputs, "cpu", torch.float32), {})
