"""What the script of a model or pipeline of diffusers may do without. Only a run shows if its bug can."""

import copy
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

import torch

from offcheck.scripts.real import shorten
from offcheck.wire import Json

_READS_TEXT = re.compile(r"text_encoder|tokenizer|^processor$")
_PROMPTS = re.compile(r"(negative_)?prompt|max_sequence_length|text_encoder_out_layers")


@dataclass(frozen=True)
class Sketch:
    """A recipe, as far as cuts change it."""

    architecture: str
    config: Json
    inputs: Json
    saves: bool = True
    """Whether the model is saved and loaded again."""
    evaluates: bool = True
    """Whether it leaves training mode."""

    @property
    def components(self) -> Json:
        """Each is `{CLASS: SETTINGS}`. A model alone has none."""
        parts = self.config.items() if self.is_a_pipeline else ()
        return {key: part for key, part in parts if isinstance(part, dict)}

    @property
    def is_a_pipeline(self) -> bool:
        return not issubclass(_class_named(self.architecture), torch.nn.Module)

    @property
    def takes(self) -> Any:
        """The parameters of a call."""
        return inspect.signature(_class_named(self.architecture).__call__).parameters


Cut = Callable[[Sketch], Sketch]


def _class_named(name: str) -> Any:
    return import_module("offcheck.models.diffusers.building").class_named(name)


def _without_settings(paths: list[tuple[str, ...]], sketch: Sketch) -> Sketch:
    config = copy.deepcopy(sketch.config)
    for path in paths:
        part = config
        for key in path[:-1]:
            part = part.get(key) or {}
        part.pop(path[-1], None)
    return replace(sketch, config=config)


def _without_components(keys: list[str], inputs: Json, sketch: Sketch) -> Sketch:
    """`inputs` are those that make up for them."""
    return replace(sketch, config=sketch.config | dict.fromkeys(keys), inputs=sketch.inputs | inputs)


def _trimmings(sketch: Sketch, raises: bool) -> Iterator[list[Cut]]:
    """What hardly any bug needs."""
    of_tokenizers: list[tuple[str, ...]] = [
        (key, name, setting)
        for key, part in sketch.components.items()
        for name in part
        for setting in ("chat_template", "extra_ids")
        if "Tokenizer" in name
    ]
    # Dropout would hide whether two outputs differ for another reason.
    training = [partial(replace, evaluates=False)] * raises
    yield [partial(_without_settings, of_tokenizers), partial(replace, saves=False), *training]


def _text_encoders(sketch: Sketch, raises: bool) -> Iterator[list[Cut]]:
    """Other inputs may bring another bug, and only an error tells by its traceback that they have not."""
    keys = [key for key in sketch.components if _READS_TEXT.search(key)]
    if not (raises and keys and "prompt_embeds" in sketch.takes and sketch.inputs.get("prompt")):
        return
    offered = import_module("offcheck.models.diffusers.calls").EMBEDDINGS
    inputs = {key: value for key, value in sketch.inputs.items() if not _PROMPTS.fullmatch(key)}
    inputs |= {key: value for key, value in offered.items() if value and key in sketch.takes}
    if "prompt" in sketch.takes and sketch.takes["prompt"].default is not None:
        inputs["prompt"] = None
    unguided = {key: value for key, value in inputs.items() if not key.startswith("negative_")}
    unguided |= {"guidance_scale": 1} if "guidance_scale" in sketch.takes and unguided != inputs else {}
    if getattr(sketch.takes.get("negative_prompt"), "default", None) is not None:
        inputs["negative_prompt"] = None
    for each in (unguided, *[inputs] * (inputs != unguided)):
        yield [partial(_with_embeddings, keys, each)]


def _with_embeddings(keys: list[str], inputs: Json, sketch: Sketch) -> Sketch:
    return _without_components(keys, {}, replace(sketch, inputs=inputs))


def _components(sketch: Sketch, raises: bool) -> Iterator[list[Cut]]:
    """Those that many pipelines can run without: a decoder, and one of several encoders."""
    for key in sketch.components:
        if key.endswith("vae") and "output_type" in sketch.takes:
            yield [partial(_without_components, [key], {"output_type": "latent"})]
        elif re.fullmatch(r"text_encoder_\d", key):
            pair = [each for each in (key, key.replace("text_encoder", "tokenizer")) if each in sketch.config]
            yield [partial(_without_components, pair, {})]


def _inputs(sketch: Sketch, raises: bool) -> Iterator[list[Cut]]:
    """Those whose defaults keep a call small. A check of values needs its output as a tensor."""
    keys = ["negative_prompt", "max_sequence_length"]
    keys += ["output_type"] * (raises and sketch.inputs.get("output_type") == "pt")
    yield [*(partial(_without_input, key) for key in keys if sketch.inputs.get(key)), _with_blank_pictures]


def _with_blank_pictures(sketch: Sketch) -> Sketch:
    def blank(spec: Any) -> Any:
        if isinstance(spec, list):
            return [*map(blank, spec)]
        return {"blank": spec["picture"]} if isinstance(spec, dict) and "picture" in spec else spec

    return replace(sketch, inputs={key: blank(spec) for key, spec in sketch.inputs.items()})


def _without_input(key: str, sketch: Sketch) -> Sketch:
    return replace(sketch, inputs={name: value for name, value in sketch.inputs.items() if name != key})


def _settings(sketch: Sketch, raises: bool) -> Iterator[list[Cut]]:
    """A cut for each component: of what sizes no tensor, of what keeps it small anyway, and of its heads."""
    parts: list[tuple[tuple[str, ...], str, Json]] = [
        ((key, name), name, it) for key, part in sketch.components.items() for name, it in part.items()
    ]
    rounds: list[list[Cut]] = [[], [], []]
    for above, name, settings in parts or [((), sketch.architecture, sketch.config)]:
        if issubclass(cls := _class_named(name), torch.nn.Module):
            idle, sizes = spare(cls, settings)
        else:
            idle, sizes = [(key,) for key in settings if "Scheduler" in name], []
        # The usual number seldom divides a small width well.
        heads = [path for path in (*idle, *sizes) if path[-1].endswith("heads")]
        others = ([path for path in each if path not in heads] for each in (idle, sizes))
        for paths, cuts in zip((*others, heads), rounds, strict=True):
            cuts += [partial(_without_settings, [(*above, *path) for path in paths])] * bool(paths)
    yield from rounds


def spare(cls: Any, settings: Json) -> tuple[list[tuple[str, ...]], list[tuple[str, ...]]]:
    """Of one model, the settings that change no shape, and those that can go while it stays small."""

    def shapes(paths: list[tuple[str, ...]]) -> dict[str, torch.Size] | None:
        fewer = _without_settings(paths, Sketch("", settings, {})).config
        with suppress(Exception):
            model = import_module("offcheck.models.diffusers.trial").on_meta(cls, fewer)
            return {name: each.shape for name, each in (*model.named_parameters(), *model.named_buffers())}
        return None

    idle: list[tuple[str, ...]] = []
    sizes: list[tuple[str, ...]] = []
    wanted = shapes([])
    for path, _ in shorten.numbers(settings) if wanted else ():
        if (found := shapes([*idle, path])) == wanted:
            idle.append(path)
        elif (
            found
            and wanted
            and found.keys() == wanted.keys()
            and shorten.is_small(shapes([*idle, *sizes, path]))
        ):
            sizes.append(path)
    return idle, sizes


KINDS = (_trimmings, _text_encoders, _components, _inputs, _settings)
"""By how many lines they usually save for one try. Each gives lists of cuts that are tried together."""
