"""From what `--model` names to a plain model that can be had again and again."""

import difflib
import shutil
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from offcheck.importing import BadInput
from offcheck.models import checkpoints, functions, loras
from offcheck.models.generated.kinds import SOURCE, Design
from offcheck.models.generated.layers import WIDTH
from offcheck.models.recipe import Recipe, Unbuildable, make_inputs
from offcheck.models.steps import (
    copied,
    dtype_of,
    forward,
    in_dtype,
    loader_of,
    moved,
    pretrained,
    root_of,
    state_of,
    tensors_in,
)
from offcheck.wire import Json

FUNCTION = "function"
"""The `library` of a recipe whose `architecture` is a user's function."""
LIBRARIES = ("transformers", "diffusers")


def library(name: str) -> Any:
    """Our package for the models of a library."""
    if name not in LIBRARIES:
        raise BadInput(f"a recipe is for {' or '.join(LIBRARIES)}, not for `{name}`")
    if find_spec(name) is None:
        raise BadInput(f"{sys.executable} has no {name}: install it, or choose another Python with --python")
    return import_module(f"offcheck.models.{name}")


def types_of(name: str, changed_files: Collection[str]) -> list[str]:
    """Every type of a library. Those whose own source has changed come first."""
    package = library(name)

    def is_unchanged(type_name: str) -> bool:
        source = package.source_of(type_name)
        return not any(file.startswith(source) for file in changed_files)

    return sorted(package.types(), key=is_unchanged)


def _type_of(source: str, preferred: str) -> tuple[str, str]:
    """The library that has a `type:`, and its own spelling of it."""
    wanted, known = source.removeprefix("type:"), []
    for name in (preferred, *(name for name in LIBRARIES if name != preferred and find_spec(name))):
        known += library(name).types()
        if found := next((each for each in known if each.lower() == wanted.lower()), None):
            return name, f"type:{found}"
    close = difflib.get_close_matches(wanted, known, n=3)
    raise BadInput(
        f"there is no model type {wanted!r}" + f": did you mean {' or '.join(close)}?" * bool(close)
    )


def check_source(source: str, preferred: str) -> None:
    """Refuses a mistyped name before any model takes time."""
    if functions.is_function(source):
        functions.function_at(source)
    elif source.startswith("type:"):
        _type_of(source, preferred)


def recipe_for(source: str, preferred: str, full_size: bool, retie: bool) -> Recipe:
    """A name is looked for in the `preferred` library first."""
    if functions.is_function(source):
        if retie:
            raise Unbuildable("its ties are as its function made them")
        return Recipe(FUNCTION, source, {}, {})
    if found := loras.read(source, full_size):
        return replace(recipe_for(found[0], "transformers", full_size, retie), lora=found[1])
    checkpoints.guard(source)
    if source.startswith("type:"):
        chosen, source = _type_of(source, preferred)
    else:
        chosen = (
            "diffusers" if find_spec("diffusers") and library("diffusers").owns(source) else "transformers"
        )
    recipe: Recipe = library(chosen).recipe(source, full_size, retie)
    return recipe


def skeleton_of(source: str, opened: "Specimen") -> Any:
    """The model at its full size, for a planner. None if that cannot be had."""
    recipe = opened.recipe
    if recipe.library == FUNCTION or recipe.weights:
        return opened.model
    if recipe.library != "transformers" or recipe.quantization:
        return None
    base = found[0] if (found := loras.read(source, False)) else source
    return library(recipe.library).skeleton(base, type(opened.model).__name__)


@dataclass(frozen=True)
class Specimen:
    recipe: Recipe
    model: Any
    """It is only ever copied and read."""
    inputs: Any
    checkpoint: str | None
    """Where `from_pretrained` finds it, if plain models are to be loaded and not copied."""
    save: Callable[[], object] = field(default=lambda: None, kw_only=True)
    """Writes that checkpoint."""
    rebuilt: bool = field(default=False, kw_only=True)
    """Whether it cannot be copied, so that its function is called for each plain model."""

    @property
    def dtype(self) -> torch.dtype:
        """A checkpoint's first tensor may be one of those that are kept in float32."""
        is_named = self.recipe.library != FUNCTION and self.recipe.dtype != "auto"
        dtype: torch.dtype = getattr(torch, self.recipe.dtype) if is_named else dtype_of(self.model)
        return dtype

    def dtype_of_inputs(self, dtype: torch.dtype) -> torch.dtype:
        """The inputs that a function gives are for its model as it is. `moved` leaves them so for float32."""
        return torch.float32 if not self.recipe.inputs and dtype == self.dtype else dtype

    def plain(self, dtype: torch.dtype) -> Any:
        if self.checkpoint is None and self.rebuilt:
            return in_dtype(functions.build(self.recipe.architecture)[0], dtype)
        if self.checkpoint is None:
            return copied(self.model, dtype)
        return pretrained(loader_of(self.model), self.checkpoint, dtype)

    def write_checkpoint(self) -> None:
        """Makes it anew, whatever has been done to it."""
        if self.checkpoint:
            shutil.rmtree(self.checkpoint, ignore_errors=True)
            self.save()


@dataclass(frozen=True)
class Designed(Specimen):
    """A generated model. It has no recipe, as the case describes it."""

    design: Design

    def plain(self, dtype: torch.dtype) -> Any:
        return self.design.build() if dtype == torch.float32 else self.design.build().to(dtype)


def designed(design: Design) -> Designed:
    recipe = Recipe(SOURCE, "", {}, {"x": {"randn": [2, WIDTH]}})
    return Designed(recipe, design.build(), make_inputs(recipe.inputs), None, design)


def specimen_of(recipe: Recipe, folder: str, loads: bool, form: Json | None = None) -> Specimen:
    """A model has a checkpoint at full size, if it is quantized, or if a library `loads` it and can.

    That goes to `folder`, and `form` says how. A library that does not load gets the model with its LoRA on.
    """
    if form and (recipe.weights or recipe.quantization):
        raise Unbuildable(f"its checkpoint is used as it is, so it cannot have the option {next(iter(form))}")
    if recipe.weights:
        opened = _at_full_size(recipe, recipe.weights, folder)
    else:
        recipe, model, inputs = _built(recipe, loads)
        form = (form or {}) | ({"quantization": recipe.quantization} if recipe.quantization else {})
        if form and not hasattr(model, "config_class"):
            raise Unbuildable(f"only a model of transformers can have the option {next(iter(form))}")
        rebuilt = recipe.library == FUNCTION and not functions.can_copy(model)
        opened = Specimen(recipe, model, inputs, None, rebuilt=rebuilt)
        if (loads or form) and hasattr(model, "save_pretrained"):
            write = library("transformers").write_checkpoint if form else None
            save = partial(write, model, folder, form) if write else partial(model.save_pretrained, folder)
            saved = save()
            opened = replace(opened, model=saved if form else model, checkpoint=folder, save=save)
            if recipe.library == FUNCTION and not form and not _comes_back(opened):
                shutil.rmtree(folder)
                opened = replace(opened, checkpoint=None)
    if not opened.recipe.lora or loads:
        return opened
    return replace(opened, model=loras.with_lora(opened.model, opened.recipe.lora).eval(), checkpoint=None)


def _at_full_size(recipe: Recipe, weights: str, folder: str) -> Specimen:
    package, save = library(recipe.library), partial(checkpoints.copy, weights, folder)
    checkpoints.guard(weights)
    save()
    try:
        model = package.load(recipe.architecture, folder, getattr(torch, recipe.dtype, recipe.dtype))
    except OSError as error:
        raise BadInput(
            f"the weights of {weights} cannot be read: {str(error).replace(folder, weights)}"
        ) from error
    recipe = recipe if recipe.inputs else replace(recipe, inputs=package.inputs_at_full_size(model))
    return Specimen(recipe, model, make_inputs(recipe.inputs), folder, save=save)


def _built(recipe: Recipe, loads: bool) -> tuple[Recipe, Any, Any]:
    """The recipe with what building has shown, the model and its inputs."""
    if recipe.library != FUNCTION:
        model = library(recipe.library).build(recipe.architecture, recipe.config)
        if recipe.generation and model.can_generate():
            model.generation_config.update(**recipe.generation)
        model = model if recipe.dtype == "float32" else model.to(getattr(torch, recipe.dtype))
        return recipe, model, make_inputs(recipe.inputs)
    model, inputs = functions.build(recipe.architecture)
    for part in (model, *root_of(model).modules()):
        checkpoints.guard(getattr(part, "name_or_path", None))
    if inputs is None and not recipe.inputs:
        recipe = replace(recipe, inputs=functions.guess_inputs(recipe.architecture, model))
    model, lora = loras.taken_off(model) if loads else (model, None)
    return replace(recipe, lora=lora), model, make_inputs(recipe.inputs) if inputs is None else inputs


def _comes_back(specimen: Specimen) -> bool:
    """A function may have changed its model in a way that no checkpoint keeps."""

    def seen(model: Any) -> list[dict[str, torch.Tensor]]:
        torch.manual_seed(1)
        return [
            dict(
                tensors_in(
                    forward(model, moved(specimen.inputs, "cpu", specimen.dtype_of_inputs(specimen.dtype)))
                )
            ),
            state_of(model),
        ]

    try:
        torch.testing.assert_close(
            seen(specimen.plain(specimen.dtype)),
            seen(replace(specimen, checkpoint=None).plain(specimen.dtype)),
        )
    except Exception:
        return False
    hooks = (each._forward_hooks or each._forward_pre_hooks for each in root_of(specimen.model).modules())
    return not any(hooks)
