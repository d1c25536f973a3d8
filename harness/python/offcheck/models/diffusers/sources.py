"""Reading what a source is: a class's name and its settings at full size. Only JSON is downloaded."""

import difflib
from pathlib import Path
from typing import Any

import diffusers

from offcheck.importing import BadInput
from offcheck.models import hub
from offcheck.models.diffusers import starts
from offcheck.models.diffusers.components import components_of
from offcheck.models.recipe import check_plain, own_code
from offcheck.wire import Json


def types() -> list[str]:
    """The models, then the pipelines that diffusers has not set aside as deprecated."""
    models = (name for name in dir(diffusers.models) if is_a(name, diffusers.ModelMixin))
    return [*sorted(set(models) - {"ModelMixin"}), *sorted(_pipelines())]


def _pipelines() -> dict[str, str]:
    """Each with its package, from diffusers' own table. To import them all takes seconds, and may fail."""
    return {
        name: package
        for name, package in diffusers.pipelines._class_to_module.items()
        if name.endswith("Pipeline")
        and not name.startswith(("Flax", "Onnx"))
        and not package.startswith(("deprecated", "pipeline_"))
    }


def source_of(name: str) -> str:
    """How the paths of a type's own files start."""
    if package := _pipelines().get(name):
        return f"diffusers/pipelines/{package.replace('.', '/')}/"
    return f"{getattr(diffusers, name).__module__.replace('.', '/')}.py"


def is_a(name: object, base: type) -> bool:
    cls = getattr(diffusers, name, None) if isinstance(name, str) else None
    return isinstance(cls, type) and issubclass(cls, base)


def owns(source: str) -> bool:
    """Whether a hub id, a folder or a file is diffusers'."""
    try:
        return not source.startswith("type:") and "_class_name" in _top(source)
    except BadInput:
        return False


def read(source: str) -> tuple[str, Json]:
    """A pipeline's components are `{CLASS: SETTINGS}`."""
    if source.startswith("type:"):
        name = _type(source.removeprefix("type:"))
        is_pipeline = is_a(name, diffusers.DiffusionPipeline)
        return name, components_of(getattr(diffusers, name)) if is_pipeline else starts.MODELS.get(name, {})
    config = _top(source)
    if "_class_name" not in config:
        raise BadInput(f"{source} is not a model of diffusers: its configuration has no `_class_name`")
    name = config["_class_name"]
    check_plain(config)
    if not isinstance(name, str) or "auto_map" in config:
        raise own_code("its configuration names")
    if is_a(name, diffusers.ModelMixin):
        return name, config
    if is_a(name, diffusers.DiffusionPipeline):
        root = str(Path(source).parent) if Path(source).is_file() else source
        named = {key: value for key, value in config.items() if not key.startswith("_")}
        return name, {key: _component(root, key, value) for key, value in named.items()}
    raise own_code(f"diffusers {diffusers.__version__} has no model or pipeline {name}, so it needs")


def _type(asked: str) -> str:
    known = {name.lower(): name for name in types()}
    if asked.lower() in known:
        return known[asked.lower()]
    if is_a(asked, diffusers.DiffusionPipeline):
        raise BadInput(f"{asked} is no type, as it is abstract or deprecated: give a hub id or a folder")
    close = difflib.get_close_matches(asked.lower(), known) or [key for key in known if asked.lower() in key]
    hint = f": did you mean {' or '.join(known[key] for key in close[:3])}?" if close else ""
    raise BadInput(f"diffusers {diffusers.__version__} has no type `{asked}`{hint}")


def _component(root: str, key: str, entry: Any) -> Any:
    if not (isinstance(entry, list) and len(entry) == 2 and all(isinstance(x, str | None) for x in entry)):
        return entry
    library, name = entry
    if library is None or name is None:
        return None
    # A file of that name in the component's folder is loaded in place of the library.
    has_code = Path(root, key, f"{library}.py").exists()
    if has_code or not (library in ("diffusers", "transformers") or hasattr(diffusers.pipelines, library)):
        raise own_code(f"its {key} is {library}.{name}, and so")
    if "Tokenizer" in name and library == "transformers":
        return {name: {}}
    if library not in ("diffusers", "transformers") or name.endswith(("Processor", "Fast", "Extractor")):
        # Such as a safety checker: a case cannot name it, and most pipelines run without.
        return None
    file = "scheduler_config.json" if "Scheduler" in name else "config.json"
    # The oldest pipelines have no folders.
    config = hub.json_of(root, f"{key}/{file}") or hub.json_of(root, file)
    if config is None:
        raise BadInput(f"{root} has no configuration for its {key}")
    check_plain(config)
    return {name: config}


def _top(source: str) -> Json:
    file = Path(source) if Path(source).is_file() else hub.file_of(source, "model_index.json", "config.json")
    if file is None:
        raise BadInput(f"{source} has no model_index.json and no config.json")
    return hub.parse(file)
