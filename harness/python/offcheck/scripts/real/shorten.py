"""Settings, inputs and keys of a map that a model can do without. Only a run shows if its bug can too."""

import copy
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch

from offcheck.models.recipe import make_inputs
from offcheck.wire import Json

_MOST_WEIGHTS = 3_000_000
"""A default is a real model's size. With this many numbers, a script still runs at once."""
_LONGEST_MAP = 1000
"""Characters, which make ten lines."""
_OF_DEPTH = re.compile(r"layers$|depth")
"""Their defaults give other modules, which takes long to find out."""


def without_full_masks(inputs: Json) -> Json:
    def is_full(key: str) -> bool:
        made = make_inputs(inputs[key]) if key in ("attention_mask", "decoder_attention_mask") else None
        return isinstance(made, torch.Tensor) and bool((made == 1).all())

    return {key: value for key, value in inputs.items() if not is_full(key)}


def coarser(device_map: dict[str, Any], module: str) -> dict[str, Any]:
    """A long map in which only the way to a module is split up. Other parts go where their first key is."""
    if len(repr(device_map)) <= _LONGEST_MAP:
        return device_map
    merged, way = dict[str, Any](), module.split(".") if module else []
    for key, to in device_map.items():
        names = key.split(".")
        shared = next(
            (index for index, (one, other) in enumerate(zip(names, way, strict=False)) if one != other),
            len(way),
        )
        merged.setdefault(".".join(names[: shared + 1]), to)
    return merged


def grouped(device_map: dict[str, Any]) -> str:
    """An expression that names the most common device once."""
    ((usual, _),) = Counter(device_map.values()).most_common(1)
    others = {key: to for key, to in device_map.items() if to != usual}
    return f"dict.fromkeys({[key for key in device_map if key not in others]!r}, {usual!r})" + (
        f" | {others!r}" if others else ""
    )


def fewer_settings(
    build: Callable[[Json], Any], config: Json, inputs: Json, keeps_sizes: bool
) -> Iterator[Json]:
    """Each lacks one more, has the same tensors by name, and runs the same modules on the inputs."""

    def shapes(settings: Json) -> dict[str, torch.Size]:
        with torch.device("meta"):
            return {name: each.shape for name, each in build(settings).state_dict().items()}

    def running(settings: Json) -> set[str]:
        model, ran = build(settings).eval(), set[str]()
        for name, module in model.named_modules():
            module.register_forward_pre_hook(lambda *_, name=name: ran.add(name))
        with torch.no_grad():
            model(**make_inputs(inputs))
        return ran

    def serves(settings: Json) -> bool:
        with suppress(Exception):
            found = shapes(settings)
            if found == wanted or (is_small(found) and not keeps_sizes and found.keys() == wanted.keys()):
                return running(settings) == ran
        return False

    try:
        wanted, ran = shapes(config), running(config)
    except Exception:
        return
    for path, _ in sorted(numbers(config), key=lambda each: -len(f"{each[0][-1]}{each[1]}")):
        fewer = part = copy.deepcopy(config)
        for key in path[:-1]:
            part = part[key]
        del part[path[-1]]
        if part and serves(fewer):
            yield (config := fewer)


def is_small(shapes: dict[str, torch.Size] | None) -> bool:
    return shapes is not None and sum(each.numel() for each in shapes.values()) <= _MOST_WEIGHTS


def numbers(config: Json, above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The default of any other setting, such as a backbone's, may have something downloaded."""
    for key, value in config.items():
        if isinstance(value, dict):
            yield from numbers(value, (*above, key))
        elif type(value) in (int, float, list) and not _OF_DEPTH.search(key):
            yield (*above, key), value
