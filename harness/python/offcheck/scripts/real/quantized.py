"""The lines that save a checkpoint of compressed-tensors. A recording would have one for each layer."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

from offcheck.scripts.real.literals import keywords
from offcheck.wire import Json

_SCALES = """\
for name, tensor in original.named_parameters():
    if name.endswith('_scale'):
        tensor.data.fill_(0.01 if name.endswith('weight_scale') else 1)"""


def saving(name: Callable[[Any], str], form: Json) -> list[str] | None:
    """From the `original` to its `checkpoint`. None for any other form of checkpoint."""
    ours = import_module("offcheck.models.transformers.saving")
    if form.keys() != {"quantization"} or not (settings := ours.compressed_settings(form["quantization"])):
        return None
    config, library = ours.fitted_config(settings), import_module("compressed_tensors")
    given = keywords(config.model_dump(mode="json", exclude_defaults=True))
    return [
        f"{name(library.quantization.apply_quantization_config)}(original, {name(type(config))}({given}))",
        _SCALES,
        f"compressor = {name(library.ModelCompressor)}.from_pretrained_model(original)",
        "compressor.compress_model(original)",
        "original.save_pretrained(checkpoint)",
        "compressor.update_config(checkpoint)",
    ]
