"""The ways in which a library offloads a real model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from offcheck.contract import Step
from offcheck.networks.values import DTYPES, decode_map, decode_target
from offcheck.wire import Json


@dataclass(frozen=True)
class Way:
    """One public way to offload. A built-in adapter lists its own in `_ways`."""

    name: str
    place: Callable[..., Any]
    """Returns the offloaded model. It is given what its parameters name:

    - `model`: a plain model or pipeline on the CPU
    - `cls`, `checkpoint`, `dtype`: its class, a folder for `from_pretrained`, and the dtype to load
    - `device`: where offloaded modules run, such as `"cpu"` or `"cuda:0"`
    - `device_map`, or `budgets` for a planner, or `to`: `"cpu"` or `"disk"`. With none, all goes to the CPU
    - `folder`: an empty folder
    - `blocks`: the names of the classes to load whole: none, unless the model fails without them
    - `options`: those of `options` that the case has chosen
    - `adapter`
    """
    steps: tuple[Step, ...] = ()
    """How a model that is offloaded so is saved, read or made plain again, if it can be."""
    applies: Callable[[Any], bool] = lambda model: True
    """Whether the library offers it for this plain model."""
    needs_accelerator: bool = False
    unpromised: str | None = None
    """If the library does not promise it, why. What breaks is then an advisory."""
    before: tuple[Step, ...] = ()
    """For a generated model: any one of these may be done to it first. They may take `device`."""
    options: tuple[str, ...] = ()
    """For a generated model: any of these may be chosen."""
    plain: Callable[..., Any] | None = None
    """What the twin goes through, if `place` does more than offload."""


def placing_of(layout: Json) -> dict[str, Any]:
    """The arguments of `Way.place` that a layout of the protocol gives."""

    placing: dict[str, Any] = {
        "device": layout.get("device", "cpu"),
        "dtype": DTYPES[layout.get("dtype", "f32")],
    }
    if "map" in layout:
        placing["device_map"] = decode_map(layout["map"])
    if "budgets" in layout:
        placing["budgets"] = {decode_target(device): size for device, size in layout["budgets"].items()}
    return placing | {"to": layout.get("to", "cpu"), "options": layout.get("options", [])}
