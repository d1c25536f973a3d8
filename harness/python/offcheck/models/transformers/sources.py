"""From what the user named to a configuration, and the classes that it may be built as."""

import copy
import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import constants
from transformers.models.auto import configuration_auto, modeling_auto

from offcheck.importing import BadInput
from offcheck.importing.sources import in_utf8
from offcheck.models import hub
from offcheck.models.recipe import QUANTIZERS, check_plain
from offcheck.models.transformers.released import ARGUMENTS
from offcheck.wire import Json

# The richest first. The last is the model without a head.
HEADS = (
    *("FOR_SPEECH_SEQ_2_SEQ_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_IMAGE_TEXT_TO_TEXT_", "FOR_MASKED_LM_"),
    *("FOR_CAUSAL_LM_", "FOR_CTC_", "FOR_OBJECT_DETECTION_", ""),
)
_STRATEGY = (
    *("do_sample", "num_beams", "early_stopping", "length_penalty", "cache_implementation", "guidance_scale"),
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty", "no_repeat_ngram_size"),
)


def _tables(*more: str) -> list[Any]:
    return [getattr(modeling_auto, f"MODEL_{head}MAPPING_NAMES", {}) for head in (*HEADS, *more)]


def types() -> list[str]:
    """Every model type of the installed transformers."""
    return sorted({name for table in _tables() for name in table})


def source_of(name: str) -> str:
    """How the paths of a type's own files start."""
    return f"transformers/models/{configuration_auto.model_type_to_module_name(name).replace('.', '/')}/"


@contextmanager
def offline() -> Iterator[None]:
    """Some configurations ask the hub about their backbone as they are made."""
    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


def check_type(name: str) -> None:
    if name not in (known := types()):
        close = difflib.get_close_matches(name.lower(), known, n=3)
        hint = f": did you mean {' or '.join(close)}?" if close else ""
        raise BadInput(f"transformers {transformers.__version__} has no model type {name!r}{hint}")


def default_config(name: str) -> Any:
    return transformers.AutoConfig.for_model(name, **copy.deepcopy(ARGUMENTS.get(name, {})))


def read_config(source: str) -> Any:
    """The configuration of a hub id, a folder or a config.json. No code of theirs runs."""
    file = Path(source) if Path(source).is_file() else hub.file_of(source, "config.json")
    if file is None:
        lacks = "has" if Path(source).is_dir() else "is no folder, and at that name and revision the hub has"
        raise BadInput(f"{source} {lacks} no config.json")
    fields = hub.parse(file)
    check_plain(fields, QUANTIZERS)
    if not isinstance(name := fields.get("model_type"), str):
        raise BadInput(f"the configuration of {source} has no model_type")
    if name not in transformers.CONFIG_MAPPING:
        check_type(name)
    try:
        with in_utf8(str(file)) as readable:
            return transformers.AutoConfig.from_pretrained(readable, trust_remote_code=False)
    except ImportError:
        raise
    except Exception as error:
        raise BadInput(f"the configuration of {source} is not valid: {first_line(error)}") from error


def read_generation(source: str) -> Json | None:
    """The settings that choose among tokens. Those that name tokens or lengths are for the full size."""
    settings = None if Path(source).is_file() else hub.json_of(source, "generation_config.json")
    return {name: value for name, value in (settings or {}).items() if name in _STRATEGY} or None


def classes(config: Any) -> list[Any]:
    """The class that the configuration names, or else those of its type, the richest head first."""
    tables = _tables("FOR_TEXT_TO_WAVEFORM_")
    heads = [table[config.model_type] for table in tables if config.model_type in table]
    for names in (config.architectures or (), (each if isinstance(each, str) else each[0] for each in heads)):
        found: list[Any] = [getattr(transformers, name, None) for name in dict.fromkeys(names)]
        # A stand-in for a class whose package is missing raises ImportError here, naming the package.
        found = [cls for cls in found if isinstance(cls, type) and hasattr(cls, "config_class")]
        # Some types are other names for an architecture, whose class reads their configuration as its own.
        if found := [cls for cls in found if cls.config_class is type(config)] or found[:1]:
            return found
    return []


def first_line(error: BaseException) -> str:
    # A validator's own message is wrapped in one that only names the validator.
    if type(error).__name__.startswith("StrictDataclass") and error.__cause__:
        error = error.__cause__
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
