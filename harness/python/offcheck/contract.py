"""What an adapter is given, returns and raises."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, get_args

if TYPE_CHECKING:
    from torch import Tensor

Target: TypeAlias = int | str
"""An accelerator's index, `"cpu"` or `"disk"`. Answers may also use `"cuda:0"` or a `torch.device`."""

DeviceMap: TypeAlias = dict[str, Target]
"""Dotted module or tensor names to targets. `""` is the root, and the longest matching key wins."""

Tier: TypeAlias = Literal["cpu", "disk"]
"""Where offloaded values are kept."""

Refusal: TypeAlias = Literal[
    "wrong-shape", "not-float", "packed", "replaced", "read-only", "no-backing", "superseded", "invalid-map"
]
"""Why a step was refused."""


@dataclass(frozen=True)
class Layout:
    """How offloaded modules are to be hooked."""

    buffers: bool
    """Whether persistent buffers are offloaded too. Needs the feature `offloaded-buffers`."""
    preload: list[str]
    """Classes whose modules get one hook for their whole subtree. Needs the feature `ancestor-hook`."""
    folder: Path
    """An existing folder for what goes to disk."""


@dataclass(frozen=True)
class Stored:
    """Where the value of an offloaded tensor rests, and how to read it."""

    tier: Tier
    read: Callable[[], Tensor]
    """Reads the value from the store, and changes nothing."""
    loaded: Callable[[], Tensor | None] | None = None
    """Gives the loaded copy, if there is one. By default that is the slot, unless it is meta."""

    def __post_init__(self) -> None:
        if not callable(self.read) or not (self.loaded is None or callable(self.loaded)):
            raise TypeError("`Stored` takes functions that give a tensor, such as `lambda: value`")


@dataclass(frozen=True)
class Step:
    """A step on a real model. It is right if it does to the offloaded model what it does to a plain twin."""

    take: Callable[..., Any]
    """Edits the model that it is given in place, or returns the model to go on with. The step is named
    after it. It may also take `folder`, an empty folder, `fresh`, a new plain model, `options`, and `lora`,
    the settings of the LoRA that the user named, if any. One that `saves` may also take the model's
    `inputs`, and the `checkpoint` that it was loaded from."""
    plain: Callable[..., Any] | None = None
    """Does the same to the twin, if `take` works only on an offloaded model."""
    after: Step | None = None
    """The step that must come first."""
    unpromised: str | None = None
    """If the library does not promise it on an offloaded model, why. What breaks is then an advisory."""
    options: tuple[str, ...] = ()
    """What a case may choose, each as `NAME` or `NAME=VALUE`. Both sides get the chosen ones as a dict."""
    applies: Callable[[Any], bool] = lambda model: True
    """Whether the library offers it for this plain model."""
    saves: bool = False
    """Whether it uses the model up, and returns a `Checkpoint`. Its options are then tried together too."""
    crossed: tuple[str, ...] = ()
    """If it `saves`: those of its `options` that say how it offloads, to try beside each of the others."""
    suits: Callable[[Any, str], bool] = lambda model, option: True
    """Whether one of its `options` means anything for this plain model."""

    @property
    def name(self) -> str:
        """As a case file has it."""
        return self.take.__name__.strip("_").replace("_", "-")


@dataclass(frozen=True)
class Checkpoint:
    """What a step that `saves` has made of a model. It must equal the twin's, and load whole."""

    folder: str
    """It has what `save_pretrained` writes."""
    changes: Collection[str] = ()
    """Patterns such as `"*.weight_scale"`. Each must match a saved tensor that is new, or has new values."""
    source: Any = None
    """A plain model such as `fresh`, if the step should keep that one's outputs but for rounding."""
    outputs: Any = None
    """What to compare with those, under the same names. By default, the outputs of the loaded checkpoint."""
    load: Callable[[str], tuple[Any, Mapping[str, Any]]] | None = None
    """In place of `from_pretrained(folder, output_loading_info=True)`. It may raise `Declined`."""


class UserHook(Protocol):
    """A hook of the user's. Call it before its module's forward, which then gets what it returns."""

    @property
    def number(self) -> int:
        """Tells the hooks of one case apart."""

    def __call__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]: ...


UNPROMISED: list[tuple[str, tuple[str, ...]]] = []
"""The calls of `Adapter.unpromised` in the current action, by any adapter that it goes through."""


class Declined(Exception):
    """Raise this, with the reason, where the library has no way to take a step. The case ends unjudged."""


class Refused(Exception):
    """Raise this to refuse an invalid step, as in `Refused("wrong-shape")`."""

    def __init__(self, refusal: Refusal, message: str = "") -> None:
        if refusal not in get_args(Refusal):
            raise TypeError(f"{refusal!r} is not a refusal: use one of {', '.join(get_args(Refusal))}")
        super().__init__(message or refusal)
        self.refusal = refusal
