"""Tries ever less eager ways to shrink a model, until one runs."""

import copy
import logging
import re
import tempfile
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from offcheck.importing import BadInput
from offcheck.models.recipe import Recipe, Unbuildable
from offcheck.models.steps import copied, dtype_of
from offcheck.models.transformers import sources
from offcheck.models.transformers.fields import fields_of, make, parts, shorten
from offcheck.models.transformers.inputs import Found, find_inputs
from offcheck.models.transformers.released import with_features, with_own_backbones
from offcheck.models.transformers.running import build
from offcheck.models.transformers.shrinking import SCALES, shrink
from offcheck.wire import Json

MOST_ELEMENTS = 8_000_000
INCOMPLETE = "its default configuration is incomplete"
INVALID = "no small configuration of it is valid"
TOO_LARGE = "it stays too large when shrunk"
NO_INPUT = "no input was found that it takes"
NO_TIE = "tie_word_embeddings changes no tie in it"


def recipe(source: str, full_size: bool, retie: bool) -> Recipe:
    """`source` is `type:NAME`, a hub id, a folder or a config.json."""
    name = source.removeprefix("type:") if source.startswith("type:") else None
    if full_size and (name is not None or Path(source).is_file()):
        raise BadInput(f"{source} has no weights: the full size needs a hub id or a folder")
    with _quiet(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        if name is None:
            with _failing_as(INVALID):
                config = sources.read_config(source)
            quantization = vars(config).pop("quantization_config", None)
            if full_size:
                return replace(_full_size(source, config, retie), quantization=quantization)
        else:
            sources.check_type(name)
        with sources.offline():
            if name is not None:
                with _failing_as(INCOMPLETE):
                    config = sources.default_config(name)
            small = _small(config, name is not None, retie)
            small = _under_its_own_name(small, config.model_type)
        if name:
            return small
        dtype, generation = _dtype_of(config) or "float32", sources.read_generation(source)
        return replace(small, dtype=dtype, generation=generation, quantization=quantization)


def skeleton(source: str, architecture: str) -> Any:
    """The model at its full size, on the meta device."""
    with _quiet():
        is_type = source.startswith("type:")
        config = sources.default_config(source[5:].lower()) if is_type else sources.read_config(source)
        with sources.offline(), torch.device("meta"):
            return getattr(transformers, architecture)(config)


def _dtype_of(config: Any) -> str | None:
    name = str(config.dtype).removeprefix("torch.")
    return name if name in ("float16", "bfloat16", "float32", "float64") else None


def _under_its_own_name(small: Recipe, model_type: str) -> Recipe:
    """A type that borrows another's classes has its own names for the tensors in a checkpoint."""
    cls = getattr(transformers, small.architecture)
    if model_type == cls.config_class.model_type:
        return small
    named = replace(small, config=small.config | {"model_type": model_type})
    # Those names may be for another head. Tensors would then be missing, through no fault of offloading.
    with suppress(Exception), tempfile.TemporaryDirectory() as folder:
        build(named.architecture, named.config).save_pretrained(folder)
        if not cls.from_pretrained(folder, output_loading_info=True)[1]["missing_keys"]:
            return named
    return small


def _small(config: Any, add_features: bool, retie: bool) -> Recipe:
    with _failing_as(INVALID):
        plain = with_own_backbones(fields_of(config))
        classes = sources.classes(config)
    variants = [with_features(plain), plain] if add_features else [plain]
    failures = []
    for cls in classes:
        partial = None
        for fields in _candidates(variants):
            try:
                found = _try(cls, fields)
            except Unbuildable as failure:
                if str(failure).startswith("needs the package"):
                    raise
                failures.append(str(failure))
                continue
            if not found.failure:
                return _finish(cls, fields, found, retie)
            # Its towers may yet run at another scale.
            partial = partial or (fields, found)
        if partial:
            return _finish(cls, *partial, retie)
    raise Unbuildable(failures[0] if failures else "transformers has no class for it")


def _candidates(variants: list[Json]) -> Iterator[Json]:
    seen: list[Json] = []
    for scale in SCALES:
        for variant in variants:
            with _failing_as(INVALID):
                fields = shrink(variant, scale)
            fields.pop("model_type", None)
            if fields not in seen:
                seen.append(fields)
                yield fields


def _try(cls: Any, fields: Json) -> Found:
    with _failing_as(INVALID):
        empty = _on_meta(cls, fields)
        if sum(each.numel() for each in (*empty.parameters(), *empty.buffers())) > MOST_ELEMENTS:
            raise Unbuildable(TOO_LARGE)
        model = build(cls.__name__, fields)
    with _failing_as(NO_INPUT):
        return find_inputs(model)


def _on_meta(cls: Any, fields: Json) -> Any:
    config = make(cls.config_class, fields)
    with torch.device("meta"):
        return cls(config)


def _finish(cls: Any, fields: Json, found: Found, retie: bool) -> Recipe:
    if retie:
        fields = _retied(cls, fields)
        found = _try(cls, fields)
    return Recipe("transformers", cls.__name__, shorten(cls.config_class, fields), found.inputs)


def _retied(cls: Any, fields: Json) -> Json:
    def ties(given: Json) -> int:
        model = _on_meta(cls, given)
        return len([*model.named_parameters(remove_duplicate=False)]) - len([*model.parameters()])

    with _failing_as(NO_TIE):
        before = ties(fields)
        # Parts can disagree about the setting, so which way is the other way shows only in the model.
        for tied in (not before, bool(before)):
            flipped = copy.deepcopy(fields)
            for part in parts(flipped):
                if part is flipped or "tie_word_embeddings" in part:
                    part["tie_word_embeddings"] = tied
            if ties(flipped) != before:
                return flipped
    raise Unbuildable(NO_TIE)


def _full_size(source: str, config: Any, retie: bool) -> Recipe:
    if retie:
        raise Unbuildable("its ties are fixed by its weights")
    with _failing_as(INVALID):
        cls = next(iter(sources.classes(config)), None)
    if cls is None:
        raise Unbuildable("transformers has no class for it")
    return Recipe("transformers", cls.__name__, {}, {}, weights=source, dtype=_dtype_of(config) or "auto")


def inputs_at_full_size(model: Any) -> Json:
    with _quiet(), _failing_as(NO_INPUT):
        # Inputs are guessed in float32.
        as_it_is = dtype_of(model) == torch.float32 or getattr(model, "is_quantized", False)
        return find_inputs(model if as_it_is else copied(model, torch.float32)).inputs


@contextmanager
def _failing_as(reason: str) -> Iterator[None]:
    """A model's code may raise anything at all."""
    try:
        yield
    except (Unbuildable, BadInput):
        raise
    except Exception as error:
        if isinstance(error, ImportError):
            named = re.search(r"requires the (\S+) library|No module named '(\w+)|install (\w+)", str(error))
            if named:
                raise Unbuildable(f"needs the package {named[named.lastindex or 0].lower()}") from error
        detail = re.sub(r"(?<![\w/])/[\w./-]+|https?://\S+", "...", sources.first_line(error))
        raise Unbuildable(f"{reason}: {textwrap.shorten(detail, 160, placeholder=' ...')}") from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Most guesses are wrong, and what they warn of says nothing about the one that is kept."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
