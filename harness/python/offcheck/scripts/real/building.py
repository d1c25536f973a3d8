"""The lines that make a real model, its checkpoint and its inputs."""

import copy
import json
import sys
import tempfile
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from itertools import starmap
from pathlib import Path
from typing import Any

import torch

from offcheck.models import functions, hub, loras, specimen, steps
from offcheck.models.generated.kinds import Design
from offcheck.models.generated.layers import marked
from offcheck.models.recipe import Recipe, make_inputs
from offcheck.options import chosen_in
from offcheck.scripts.brief import Unscriptable
from offcheck.scripts.definitions import Definitions
from offcheck.scripts.real import quantized, shorten
from offcheck.scripts.real.literals import is_name, keywords, literal
from offcheck.scripts.real.recorder import Recorder
from offcheck.scripts.real.tidy import block
from offcheck.scripts.syntax import call
from offcheck.wire import Json
from offcheck.worker import folders


class Noise(str):
    """A statement that only makes wrong values easier to see."""


def _noise(parts: dict[str, torch.nn.Module]) -> list[Noise]:
    """`parts` are the `original`, or else its components, by their expressions."""
    if "original" in parts:
        # A buffer may be a variance.
        lines, whole, noise = [], "original", "0.1 * torch.rand"
    else:
        # With weights that all grow, every pixel would end up at a bound.
        lines, whole, noise = [f"parts = nn.ModuleList([{', '.join(parts)}])"], "parts", "0.05 * torch.randn"
    body = f"tensor.add_({noise}(tensor.shape))"
    state = (each for part in parts.values() for each in part.state_dict().values())
    if not all(torch.is_tensor(each) and each.is_floating_point() for each in state):
        body = block("if torch.is_tensor(tensor) and tensor.is_floating_point():", [body])
    loop = f"for tensor in {whole}.state_dict().values():  # zeros and ones would hide a wrong value"
    return [*map(Noise, lines), Noise(block(loop, [body]))]


def to(device: str) -> str:
    return {"cpu": "", "cuda:0": ".cuda()"}.get(device, f".to({device!r})")


class Builder:
    """Each method runs its lines on the recorder."""

    def __init__(
        self, model: Json, design: Design | None, loads: bool, recorder: Recorder, definitions: Definitions
    ) -> None:
        self._design, self._loads, self._recorder, self._definitions = design, loads, recorder, definitions
        self._form = chosen_in(model.get("options", ()))
        with tempfile.TemporaryDirectory() as folder:
            if design:
                self.specimen: specimen.Specimen = specimen.designed(design)
            else:
                recipe = Recipe(**json.loads(model["recipe"]))
                self.specimen = specimen.specimen_of(recipe, f"{folder}/checkpoint", loads, self._form)
            self._files = sorted({each.name for each in Path(folder).glob("checkpoint/**/*")})
        self._recipe = self.specimen.recipe
        self.search_path: dict[str, str] = {}
        """For each file or module of the user's that the script imports, the folder that it looks in."""

    @property
    def needs(self) -> list[str]:
        """A sentence for each thing of the user's that the script reads."""
        weights = filter(None, (self._recipe.weights, (self._recipe.lora or {}).get("weights")))
        copied = (path for path in weights if Path(folders.USERS, path).exists())
        uses = dict.fromkeys(self.search_path, "imports") | dict.fromkeys(copied, "works on a copy of")
        here = ", which it looks for from the current folder"
        return [f"It {verb} {path}{here * (not Path(path).is_absolute())}." for path, verb in uses.items()]

    def name(self, value: Any) -> str:
        if (name := self._definitions.name_of(value)) is None:
            raise Unscriptable(f"{value!r} is not defined at the top of a module")
        return name

    def users(self, source: str) -> str:
        """An expression for the function that `FILE.py:NAME` or `MODULE:NAME` names."""
        place, _, name = source.rpartition(":")
        if place.partition(".")[0] == "offcheck" and not place.endswith(".py"):
            return self._definitions.renamed(functions.function_at(source), "make_model")
        is_file = place.endswith(".py")
        module, folder = (Path(place).stem, Path(place).parent) if is_file else (place, Path())
        self.search_path[place] = str(folder)
        sys.path.insert(0, str(folder.resolve()))
        if is_file:
            found = find_spec(module) if is_name(module) and module != "__main__" else None
            if not found or Path(found.origin or "").resolve() != Path(place).resolve():
                return f"{self.name(import_module('runpy'))}.run_path({place!r})[{name!r}]"
        return f"{self.name(import_module(module))}.{name}"

    def start(self) -> None:
        """Leaves the `checkpoint` or the `original` from which plain models come."""
        recipe, recorder = self._recipe, self._recorder
        if self._design:
            return
        if recipe.weights:
            self._copy_checkpoint(recipe.weights)
        elif recipe.library == specimen.FUNCTION:
            self._from_function("original", "inputs")
            if recipe.lora:
                recorder.run("original = original.unload()", "vars(original).pop('peft_config', None)")
        else:
            self._from_config()
        form = self._form | ({"quantization": recipe.quantization} if recipe.quantization else {})
        if not recipe.weights and (form or self.specimen.checkpoint):
            recorder.run("checkpoint = tempfile.mkdtemp()")
            if form:
                write, given = specimen.library("transformers").write_checkpoint, recorder.namespace
                written = recorder.call(write, given["original"], given["checkpoint"], form)
                recorder.assign("original", written.must_work())
                if recorder.traces and (lines := quantized.saving(self.name, form)):
                    written.written = lambda _: lines
            else:
                recorder.run("original.save_pretrained(checkpoint)")
        if recipe.lora and not self._loads:
            if recipe.weights:
                raise Unscriptable("there is no script for a LoRA at full size with this backend")
            adapted = recorder.call(loras.with_lora, recorder.namespace["original"], recipe.lora)
            recorder.assign("original", adapted.must_work())
            recorder.run("original.eval()")

    @property
    def cls(self) -> Any:
        return steps.loader_of(self._recorder.namespace.get("original", self.specimen.model))

    def plain(self, name: str, dtype: torch.dtype) -> None:
        """Makes a model that is not offloaded."""
        recorder = self._recorder
        if self.specimen.checkpoint:
            loaded = recorder.call(steps.pretrained, self.cls, recorder.namespace["checkpoint"], dtype)
            recorder.assign(name, loaded.must_work())
            return
        if self._design:
            recorder.run("torch.manual_seed(0)", f"{name} = {self._designed(self._design)}")
        elif self.specimen.rebuilt:
            self._from_function(name, "_")
        else:
            recorder.run(f"{name} = copy.deepcopy(original)")
        if dtype != (torch.float32 if self._design else steps.dtype_of(recorder.namespace[name])):
            recorder.run(f"{name}.to({dtype})")

    def inputs(self, device: str, dtype: torch.dtype) -> None:
        dtype = self.specimen.dtype_of_inputs(dtype)
        if self._recipe.inputs or self._recipe.library != specimen.FUNCTION:
            self._recorder.run(f"inputs = {self._input(self._recipe.inputs, device, dtype)}")
        elif (device, dtype) != ("cpu", torch.float32):
            self.move_inputs("inputs", device, dtype)

    def inputs_from(self, spec: Json, placing: Json) -> str:
        """A statement for other inputs than the recipe's."""
        dtype = self.specimen.dtype_of_inputs(placing["dtype"])
        return f"inputs = {self._input(spec, placing['device'], dtype)}"

    def move_inputs(self, into: str, device: str, dtype: torch.dtype = torch.float32) -> None:
        cast = f", {dtype} if x.dtype == torch.float32 else None" * (dtype != torch.float32)
        if all(map(torch.is_tensor, self._recorder.namespace["inputs"].values())):
            moved = f"{{name: x.to({device!r}{cast}) for name, x in inputs.items()}}"
        else:
            moved = f"tree_map(lambda x: x.to({device!r}{cast}) if torch.is_tensor(x) else x, dict(inputs))"
        self._recorder.run(f"{into} = {moved}")

    def _input(self, spec: Any, device: str, dtype: torch.dtype) -> str:
        """What `make_inputs` makes of it, with other random numbers. {"blank": SIDE} is a black image."""
        if isinstance(spec, list):
            items = [self._input(each, device, dtype) for each in spec]
            is_repeated = len(items) > 2 and len(set(items)) == 1
            return f"[{items[0]}] * {len(items)}" if is_repeated else f"[{', '.join(items)}]"
        if not isinstance(spec, dict):
            return literal(spec)
        if "blank" in spec:
            return f"{self.name(import_module('PIL.Image'))}.new('RGB', ({spec['blank']}, {spec['blank']}))"
        if "picture" in spec:
            pixels = f"torch.randint(256, ({spec['picture']}, {spec['picture']}, 3)).byte().numpy()"
            return f"{self.name(import_module('PIL.Image'))}.fromarray({pixels})"
        if "randn" not in spec and "tensor" not in spec:
            entries = {key: self._input(each, device, dtype) for key, each in spec.items()}
            if all(map(is_name, entries)):
                return call("dict", *map("=".join, entries.items()))
            return "{" + ", ".join(f"{key!r}: {text}" for key, text in entries.items()) + "}"
        made = make_inputs(spec)
        sizes = ", ".join(map(str, made.shape)) or "()"
        cast = dtype if made.dtype == torch.float32 else made.dtype
        option = None if cast == torch.float32 else str(cast)
        if "randn" in spec:
            return call("torch.randn", sizes, dtype=option) + to(device)
        listed = call("torch.tensor", literal(spec["tensor"]), dtype=None if cast == made.dtype else option)
        fills = (name for name, value in (("zeros", 0), ("ones", 1)) if bool((made == value).all()))
        return min([listed, *(call(f"torch.{it}", sizes, dtype=option) for it in fills)], key=len) + to(
            device
        )

    def _from_function(self, name: str, inputs: str) -> None:
        source, recorder = self._recipe.architecture, self._recorder
        made = f"{self.users(source)}()"
        torch.manual_seed(0)
        gives_inputs = isinstance(functions.function_at(source)(), tuple)
        recorder.run("torch.manual_seed(0)", f"{name}{f', {inputs}' * gives_inputs} = {made}")
        for path, part in self._parts(name).items():
            if any(module.training for module in part.modules()):
                recorder.run(f"{path}.eval()")

    def _parts(self, name: str) -> dict[str, torch.nn.Module]:
        model = self._recorder.namespace[name]
        if isinstance(model, torch.nn.Module):
            return {name: model}
        return {f"{name}.{key}": part for key, part in steps.root_of(model).named_children()}

    def _from_config(self) -> None:
        recipe, recorder, model = self._recipe, self._recorder, self.specimen.model
        recorder.run("torch.manual_seed(0)")
        if recipe.library == "transformers":
            recorder.run(self._config(recipe.config))
            built = f"{self._class(self._classes()[0])}(config){self._eval()}"
        else:
            built = self.of_diffusers(recipe.config, evaluates=not self.specimen.checkpoint)
        recorder.run(f"original = {built}")
        parts = self._parts("original")
        dtypes = {it.dtype for part in parts.values() for it in part.parameters() if it.is_floating_point()}
        if dtypes - {dtype := getattr(torch, recipe.dtype)}:
            recorder.run(f"original.to({dtype})")
        recorder.run(*_noise(parts))
        if recipe.generation and model.can_generate():
            recorder.run(f"original.generation_config.update({keywords(recipe.generation)})")

    def _classes(self) -> tuple[Any, Any]:
        """Those of a model of transformers, and of its configuration."""
        library, kind = import_module("transformers"), self._recipe.config.get("model_type")
        cls = getattr(library, self._recipe.architecture)
        return cls, library.CONFIG_MAPPING[kind] if kind else cls.config_class

    def _config(self, config: Json) -> str:
        settings = {key: value for key, value in config.items() if key != "model_type"}
        return f"config = {self._class(self._classes()[1])}({keywords(settings)})"

    def shorter(self, placing: Json, module: str | None) -> Iterator[dict[str, str]]:
        """Ever shorter statements for some of the variables, which may no longer show the bug in `module`."""
        recipe, shorter = self._recipe, {}
        if device_map := placing.get("device_map"):
            device_map = device_map if module is None else shorten.coarser(device_map, module)
            expressions = (repr(device_map), shorten.grouped(device_map))
            shorter["device_map"] = f"device_map = {min(expressions, key=len)}"
        if recipe.library != "transformers" or recipe.weights:
            yield shorter
            return
        inputs, (cls, kind) = shorten.without_full_masks(recipe.inputs), self._classes()
        yield (shorter := shorter | {"inputs": self.inputs_from(inputs, placing)})

        def build(config: Json) -> Any:
            return cls(kind(**copy.deepcopy(config)))

        for config in shorten.fewer_settings(build, recipe.config, inputs, "budgets" in placing):
            yield shorter | {"config": self._config(config)}

    def _eval(self) -> str:
        """A model that is loaded from a checkpoint is in that mode already."""
        return "" if self.specimen.checkpoint else ".eval()"

    def of_diffusers(self, config: Json, evaluates: bool) -> str:
        """An expression for a model or a pipeline. If it `evaluates`, it leaves training mode."""
        architecture = self._recipe.architecture
        if not hasattr(self.specimen.model, "components"):
            return self._component(architecture, config, evaluates)
        parts = {
            key: self._component(*next(iter(part.items())), evaluates)
            if isinstance(part, dict)
            else literal(part)
            for key, part in config.items()
        }
        return call(
            self._class(getattr(import_module("diffusers"), architecture)), *map("=".join, parts.items())
        )

    def _component(self, name: str, settings: Json, evaluates: bool) -> str:
        cls, given = import_module("offcheck.models.diffusers.building").class_named(name), keywords(settings)
        if not issubclass(cls, torch.nn.Module):
            return f"{self._class(cls)}({given})"
        if not hasattr(cls, "config_name"):  # It is transformers'.
            given = f"{self._class(cls.config_class)}({given})"
        return f"{self._class(cls)}({given})" + ".eval()" * evaluates

    def _class(self, cls: type) -> str:
        # The libraries have a name at their top only once it has been asked for.
        getattr(sys.modules[cls.__module__.partition(".")[0]], cls.__name__, None)
        return self.name(cls)

    def _copy_checkpoint(self, weights: str) -> None:
        original = repr(weights)
        if not Path(weights).is_dir():
            top = "model_index.json" if "model_index.json" in self._files else "config.json"
            at = hub.address_of(weights) or hub.Address(weights, "", None)
            download = self.name(import_module("huggingface_hub").hf_hub_download)
            revision = repr(at.revision) if at.revision else None
            file = call(download, repr(at.repository), repr(at.below(top)), revision=revision)
            original = f"os.path.dirname({file})"
        others = f"lambda _, names: set(names).difference({self._files!r})"
        self._recorder.run(
            "scratch = tempfile.TemporaryDirectory()",
            "tempfile.tempdir = scratch.name",
            "checkpoint = tempfile.mkdtemp() + '/copy'  # the library may write to it",
            f"shutil.copytree({original}, checkpoint, ignore={others})",
        )

    def _designed(self, design: Design) -> str:
        def layer(make: Any, attributes: list[str]) -> str:
            given = ", ".join([self.name(make), *map(repr, attributes)])
            return f"{self.name(marked)}({given})" if attributes else given

        lists = (f"{key}=[{', '.join(starmap(layer, each))}]" for key, each in design.layers.items())
        return f"{self.name(design.host)}(blocks={design.blocks}, {', '.join(lists)})"
