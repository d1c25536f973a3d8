"""Building a model on the meta device, from a Hugging Face configuration or from a function."""

import json
import re
import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn

from offcheck.importing import BadInput, Missing, note, read_text


def build(source: str) -> nn.Module:
    function = None if Path(source).is_dir() else re.fullmatch(r"(.+):(\w+)", source)
    if function is None and source.endswith(".py"):
        raise BadInput(f"name the function that returns the model: {source}:function")
    try:
        model = _call(find_function(*function.groups())) if function else _from_config(source)
    except (BadInput, Missing):
        raise
    except (Exception, SystemExit) as error:
        raise BadInput(f"cannot build {source}: {type(error).__name__}: {error}") from error
    if not isinstance(model, nn.Module):
        raise BadInput(f"{source} returned {type(model).__name__}, not a torch.nn.Module")
    return model


@cache
def _run(file: Path) -> dict[str, object]:
    """Once, so that two functions of a file see the same classes."""
    return runpy.run_path(str(file))


def find_function(place: str, name: str) -> Callable[..., object]:
    # As `python file.py` and `python -m module` would, let it import what is beside it.
    is_file = place.endswith(".py")
    sys.path.insert(0, str(Path(place).resolve().parent if is_file else Path.cwd()))
    found = _run(Path(place).resolve()).get(name) if is_file else getattr(import_module(place), name, None)
    if not callable(found):
        raise BadInput(f"{place} has no function `{name}`")
    function: Callable[[], object] = found
    return function


def _call(function: Callable[[], object]) -> object:
    try:
        with torch.device("meta"):
            return function()
    except RuntimeError as error:
        # What reads a value or loads a checkpoint cannot work without data.
        note(f"building it with real tensors, because on the meta device: {error}")
        return function()


@contextmanager
def in_utf8(source: str) -> Iterator[str]:
    """For a local configuration, a copy in the one encoding that transformers reads. A hub id stays."""
    file = Path(source, "config.json") if Path(source).is_dir() else Path(source)
    if not file.is_file():
        yield source
        return
    text = read_text(file)
    try:
        json.loads(text)
    except ValueError as error:
        raise BadInput(f"{file} is not JSON: {error}") from error
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(text, encoding="utf-8")
        yield folder


def _from_config(source: str) -> object:
    if find_spec("transformers") is None:
        raise Missing(f"{sys.executable} has no transformers: install it, or choose another with --python")
    import transformers

    with in_utf8(source) as readable:
        config = transformers.AutoConfig.from_pretrained(readable, trust_remote_code=False)
    architecture = next(iter(config.architectures or ()), "AutoModel")
    if not hasattr(transformers, architecture):
        note(f"transformers has no {architecture}, so this is the base model, without a head")
    chosen = getattr(transformers, architecture, transformers.AutoModel)
    with torch.device("meta"):
        model = (chosen.from_config if chosen is transformers.AutoModel else chosen._from_config)(config)
    model.tie_weights()
    return model
