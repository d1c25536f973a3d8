"""The class that connects a library to offcheck."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from offcheck.contract import UNPROMISED, DeviceMap, Layout, Refusal, Step, Stored, Target, Tier, UserHook
from offcheck.ways import PLACEMENT, Way

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from torch.nn import Module, Parameter


class Adapter:
    """A library under test. Subclass it in a file, and run `offcheck run that_file.py`.

        class Mine(Adapter):
            name = "mylib"
            claims = ("map-valid.covers", "map-valid.matches")

            def infer_map(self, model):
                return mylib.infer_map(model)

    The operations on offer are the methods that the subclass defines, and one is enough. Setting an
    inherited one to `None` withdraws it. offcheck builds the model, runs its forward and reads its
    tensors; a method only calls the library, and lets the library's errors through.

    `module` and `tensor` are dotted paths from the root, which is `""`. New tensors and modules
    arrive on the CPU. A quantized or packed parameter has the attribute `is_packed = True`.
    """

    name: str = ""
    """The library's name. By default, that of the class."""
    version: str = "0"
    """The library's version."""
    packages: Collection[str] = ()
    """The library's top-level packages, in which errors are located. By default, its name."""
    offloading_code: Collection[str] = ()
    """For `--coverage`: patterns for the files that count, such as `"mylib/offload/*"`. By default, all of
    `packages`. A pattern that starts with `!` leaves out the files or functions that it matches."""
    claims: Collection[str] = ()
    """What it promises: clauses such as `"clean-removal.ties"`, or whole invariants."""
    advisories: Collection[str] = ()
    """What it does not promise, but should be told about. These never fail a run."""
    accepts: Collection[str] = ()
    """The opt-in features that cases may have, such as `"tied-write"`."""
    rejects: Collection[str] = ()
    """The standard features that cases may not have, such as `"disk"`."""
    declines: Collection[str] = ()
    """The shapes of case that it would decline, which are then not generated. A shape is the features,
    operations and options that a case has all of, such as `"load shared-module"` or `"disk option:pin"`."""
    seldom: Collection[str] = ()
    """The shapes of case with a step that it does not promise. Without a baseline, few cases have them."""
    added: Collection[str] = ()
    """Operations that are the adapter's own work. Those added to a built-in adapter count anyway."""
    refusals: Mapping[type[Exception], Refusal] = MappingProxyType({})
    """The library's error types that say why a step was refused."""
    copies: bool = False
    """Whether `copy.deepcopy` of an offloaded model is meant to work."""
    ranks: bool = False
    """Whether the library works in several processes, each of which then calls every method.
    torch.distributed is set up for them. A subclass of a built-in adapter has to say so again."""
    generated_models: object = False
    """Whether searches also try small models with quantized layers, tensor subclasses, views and compiled
    code: `True`, a dict of what is not promised, or a `Generated`. See docs/reference/generated-models.md."""
    ways: Collection[Way] = ()
    """The library's calls that offload a real model. By default, `dispatch`, `plan` and `offload` do that."""
    offloads: bool = True
    """False if its `ways` are another library's work, so that only edits of a real model are judged."""
    own_steps: Collection[Step] = ()
    """The library's operations that no method here stands for. A plain twin judges them."""
    models: Collection[str] = ()
    """The real models that a search without `--model` tries, such as `"type:llama"`."""
    loaders: Mapping[str, Mapping[str, object]] = MappingProxyType(
        {"transformers:PreTrainedModel.from_pretrained": PLACEMENT}
    )
    """For `--program`: the functions that give a model, each with the arguments that say where it goes. Their
    values are those for a plain model on the CPU, and `None` leaves one out."""
    placers: Collection[str] = ()
    """For `--program`: the functions that offload the model that is their first argument."""

    # Helping offcheck to look. None of these is an operation.

    def stored(self, model: Module, tensor: str) -> Stored | None:
        """Says where an offloaded tensor's value rests. `None` means in its slot, or nowhere if meta."""
        return None

    def inspecting(self, model: Module) -> AbstractContextManager[object]:
        """A context, open around calls of `stored`, in which reading a slot loads nothing."""
        return nullcontext()

    def before_forward(self, model: Module) -> None:
        """Runs before each forward, which it can decline or mark as `unpromised`."""

    def after_forward(self, model: Module, given: Tensor, returned: object) -> None:
        """Runs after each forward of a tree, to check the library's own promises about the result."""

    def unpromised(self, reason: str, *clauses: str) -> None:
        """Call this in a step that the library does not promise: what breaks is then an advisory.

        That lasts to the end of the case. It is for the named clauses or invariants, or else for all.
        """
        UNPROMISED.append((reason, clauses))

    def reset(self) -> None:
        """Forgets whatever a finished case left in the library's process-wide state."""

    def reopen(self, folder: Path) -> Mapping[str, Tensor]:
        """Reads, under every name, the store that a killed process left. Needed to accept `kill`."""
        raise NotImplementedError

    # Placing a model. Each works in place, or returns the model that takes this one's place.

    def dispatch(
        self, model: Module, device_map: DeviceMap, main: torch.device, force: bool, layout: Layout
    ) -> Module | None:
        """Places the model as the map says.

        An accelerator means resident there. `"disk"` means offloaded, and so does `"cpu"` unless
        `main`, where offloaded modules run, is the CPU. A map with one target other than `"disk"` only
        moves the model, unless `force` is set.
        """
        raise NotImplementedError

    def offload(
        self, model: Module, module: str, to: Tier, device: torch.device, layout: Layout
    ) -> Module | None:
        """Offloads a plain module and all below it, to run on `device`."""
        raise NotImplementedError

    def load(
        self,
        model: Module,
        checkpoint: Path,
        device_map: DeviceMap,
        main: torch.device,
        dtype: torch.dtype | None,
        layout: Layout,
    ) -> Module | None:
        """Loads a `.safetensors` file, or an index of several, into a meta skeleton, and dispatches it."""
        raise NotImplementedError

    def remove(self, model: Module) -> Module | None:
        """Removes all offloading, and leaves a plain model on the CPU."""
        raise NotImplementedError

    def convert(self, model: Module) -> Module | None:
        """Switches to the library's other offloading scheme, or back."""
        raise NotImplementedError

    def unwrap(self, model: Module) -> Module | None:
        """Takes out every data-parallel and compiled wrapper, at any depth."""
        raise NotImplementedError

    def copy(self, model: Module) -> Module:
        """Returns an independent copy. On offer if overridden, or if `copies` is set."""
        return deepcopy(model)

    # Maps and questions. None of these changes the model.

    def infer_map(self, model: Module) -> Mapping[str, Target | torch.device]:
        """Returns the map that says where the tensors rest."""
        raise NotImplementedError

    def plan(
        self, model: Module, budgets: dict[Target, int], no_split: list[str], dtype: torch.dtype | None
    ) -> Mapping[str, Target | torch.device]:
        """Returns a map within byte budgets, which splits no module of the named classes.

        With `default-budgets` accepted there may be no budgets, and with `planned-cast` a `dtype` that
        floating-point tensors will be loaded in.
        """
        raise NotImplementedError

    def check_map(self, model: Module, device_map: DeviceMap) -> None:
        """Raises if the map is incomplete, has an unknown name or names an absent device."""
        raise NotImplementedError

    def usable_device(self, model: Module, module: str) -> Target | torch.device:
        """Returns where a module runs, even while it is meta."""
        raise NotImplementedError

    def is_offloaded(self, model: Module, module: str) -> bool:
        """Returns whether a tensor of the module itself is offloaded."""
        raise NotImplementedError

    def read_state(self, model: Module) -> Mapping[str, Tensor]:
        """Returns every parameter and persistent buffer, under each of its names."""
        raise NotImplementedError

    def save(self, model: Module, folder: Path, shard_bytes: int | None) -> None:
        """Writes `model.safetensors`, or shards and their index, with each tie under one name."""
        raise NotImplementedError

    # Transactions

    def checkout(self, model: Module, tensor: str) -> tuple[Any, Tensor]:
        """Starts a transaction. Returns any object that stands for it, and the detached value."""
        raise NotImplementedError

    def commit(self, model: Module, transaction: Any, value: Tensor) -> None:
        """Writes the value to every alias of the parameter, cast to its dtype, or changes nothing."""
        raise NotImplementedError

    def rollback(self, model: Module, transaction: Any) -> None:
        """Restores what the commit overwrote, once. Refuses after a later write or a replacement."""
        raise NotImplementedError

    def validate(self, model: Module) -> None:
        """Raises if an offloaded parameter has no backing value, or is in a read-only store."""
        raise NotImplementedError

    def protect(self, model: Module) -> None:
        """Makes every store that the model has read-only."""
        raise NotImplementedError

    def lose(self, model: Module, tensor: str) -> None:
        """Drops an offloaded parameter's value from its store, as an accident would."""
        raise NotImplementedError

    # Structure. What is new is placed as its module is, and other names of a tie stay whole.

    def update(self, model: Module, tensor: str, value: Tensor) -> None:
        """Overwrites a parameter or buffer, and all its aliases."""
        raise NotImplementedError

    def replace(self, model: Module, tensor: str, new: Parameter) -> None:
        """Binds one name to a new parameter."""
        raise NotImplementedError

    def add_tensor(self, model: Module, tensor: str, new: Tensor, persistent: bool) -> None:
        """Registers a parameter if `new` is one, or else a buffer."""
        raise NotImplementedError

    def delete_tensor(self, model: Module, tensor: str) -> None:
        """Deletes one name."""
        raise NotImplementedError

    def set_none(self, model: Module, tensor: str) -> None:
        """Sets one name to `None`."""
        raise NotImplementedError

    def add_module(self, model: Module, module: str, new: Module) -> None:
        """Registers a submodule as its parent's last child."""
        raise NotImplementedError

    def delete_module(self, model: Module, module: str) -> None:
        """Deletes one name of a submodule."""
        raise NotImplementedError

    # Scopes and hooks

    def load_module(self, model: Module, module: str) -> AbstractContextManager[object]:
        """Returns a context in which the module's own tensors are loaded where it runs."""
        raise NotImplementedError

    def keep_loaded(self, model: Module) -> AbstractContextManager[object]:
        """Returns a context in which whatever gets loaded may stay loaded."""
        raise NotImplementedError

    def add_hook(self, model: Module, module: str, hook: UserHook, before: bool) -> None:
        """Adds a hook of the user's, before the hooks that are there or after them."""
        raise NotImplementedError

    def remove_hook(self, model: Module, module: str, number: int) -> None:
        """Removes the user's hook that has this number."""
        raise NotImplementedError
