"""What an adapter says about real and generated models."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any, Literal

from offcheck.contract import Step

PLACEMENT: Mapping[str, object] = dict.fromkeys(
    ("device_map", "max_memory", "offload_folder", "offload_buffers", "offload_state_dict")
)
"""The arguments with which a `from_pretrained` is told where its model goes."""


@dataclass(frozen=True)
class Way:
    """One public way to offload a real model, for an adapter's `ways`."""

    name: str
    place: Callable[..., Any]
    """Returns the offloaded model. It is given what its parameters name:

    - `model`: a plain model or pipeline on the CPU
    - `cls`, `checkpoint`, `dtype`: its class, a folder for `from_pretrained`, and the dtype to load
    - `device`: where offloaded modules run, such as `"cpu"` or `"cuda:0"`
    - `device_map`, or `budgets` for a planner, or `to`: `"cpu"` or `"disk"`. With none, all goes to the CPU
    - `folder`: an empty folder
    - `blocks`: the names of the classes to load whole: none, unless the model fails without them
    - `options`: a dict of those of `options` that the case has chosen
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
    """What a case may choose, each as `NAME` or `NAME=VALUE`."""
    plain: Callable[..., Any] | None = None
    """What the twin goes through, if `place` does more than offload. It takes the plain model first."""
    plan: Callable[..., Any] | None = None
    """If `place` takes `budgets`: returns the map that it would make, without loading anything. It is given
    `model`, which may be on the meta device, and what else it names."""
    offloads: bool = True
    """False if it only puts the model on `device`, where every parameter must then stay."""
    for_programs: bool = True
    """False if no program should be put through it, as it takes more than the arguments of a loader."""


@dataclass(frozen=True)
class Kind:
    """A part of generated models: a layer, an attribute, a host for the layers, or a way to compile."""

    name: str
    role: Literal["layer", "attribute", "host", "compile"]
    make: Any = None
    """A function, or as `MODULE:FUNCTION` one whose import is slow or can fail."""
    simpler: str | None = None
    """What a reducer tries in its place, so that one bug in both gets one site."""
    cpu_only: bool = False

    @property
    def function(self) -> Any:
        return resolve_name(self.make) if isinstance(self.make, str) else self.make


@dataclass(frozen=True)
class Generated:
    """For `generated_models`, where there is more to say than what is not promised."""

    unpromised: Mapping[str, str] = field(default_factory=dict)
    """Why something is not promised, each with its condition. See docs/reference/generated-models.md."""
    kinds: tuple[Kind, ...] = ()
    """Those that only this library has."""
    ways: tuple[Way, ...] = ()
    """In place of those that follow from the adapter's methods."""
    preloads: bool = True
    """Whether some cases ask for blocks to be loaded whole, if the adapter accepts that."""
