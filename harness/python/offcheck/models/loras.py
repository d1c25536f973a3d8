"""A user's LoRA as the model: the model that it goes on, and putting it there."""

import json
import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from offcheck.importing import BadInput
from offcheck.models import hub
from offcheck.wire import Json

CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")


def read(source: str, full_size: bool) -> tuple[str, Json] | None:
    """The source of its base model, and its settings. None unless the source is a LoRA."""
    if source.startswith("type:"):
        return None
    is_file = Path(source).is_file()
    file = (
        Path(source)
        if is_file
        else hub.file_of(source, "config.json", "model_index.json", CONFIG, needed=True)
    )
    if file is None or file.name != CONFIG:
        return None
    lora = hub.parse(file)
    if find_spec("peft") is None:
        raise BadInput(f"{source} is a LoRA, which needs peft: install it, or choose another --python")
    if full_size:
        weights = None if is_file else hub.file_of(source, *_WEIGHTS, needed=True)
        if weights is None:
            raise BadInput(f"{source} has no {_WEIGHTS[0]}: the full size needs the LoRA's weights")
        lora |= {"weights": str(weights.absolute())}
    return _base_of(source, lora), lora


def _base_of(source: str, lora: Json) -> str:
    if named := lora.get("base_model_name_or_path"):
        return str(named) + (f"@{lora['revision']}" if lora.get("revision") else "")
    import transformers

    cls = getattr(transformers, (lora.get("auto_mapping") or {}).get("base_model_class", ""), None)
    if cls is None:
        raise BadInput(
            f"the LoRA {source} does not say which model it is for: set its base_model_name_or_path"
        )
    return f"type:{cls.config_class.model_type}"


def taken_off(model: Any) -> tuple[Any, Json | None]:
    """The model without its LoRA, and the settings of that, if it is one of peft's."""
    if not hasattr(model, "active_peft_config"):
        return model, None
    settings = json.loads(json.dumps(model.active_peft_config.to_dict(), default=sorted))
    base = model.unload()
    vars(base).pop("peft_config", None)
    return base, settings


def with_lora(model: Any, lora: dict[str, Any], name: str = "default") -> Any:
    import peft

    settings = {key: value for key, value in lora.items() if key != "weights"}
    if "weights" in lora:
        folder = tempfile.mkdtemp()  # The library gets a copy.
        shutil.copyfile(lora["weights"], Path(folder, Path(lora["weights"]).name))
        Path(folder, "adapter_config.json").write_text(json.dumps(settings))
        return peft.PeftModel.from_pretrained(model, folder, name)
    cls = peft.PEFT_TYPE_TO_CONFIG_MAPPING[settings["peft_type"]]
    # A new one is the identity by default, and would change nothing. A shrunk model has fewer layers.
    settings |= {"init_lora_weights": False, "init_weights": False, "init_ia3_weights": False}
    fields = cls.__dataclass_fields__.keys() - {"layers_to_transform", "layers_pattern", "runtime_config"}
    return peft.get_peft_model(model, cls(**{key: settings[key] for key in fields & settings.keys()}), name)
