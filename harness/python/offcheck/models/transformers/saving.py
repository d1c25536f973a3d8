"""The forms in which a model's checkpoint is written."""

import shutil
from typing import Any

import transformers

_COMPRESSED = {
    "quant_method": "compressed-tensors",
    "config_groups": {"int8": {"targets": ["Linear"], "weights": {"num_bits": 8, "strategy": "channel"}}},
    "ignore": ["re:.*head$"],
}


def write_checkpoint(model: Any, folder: str, options: dict[str, Any]) -> Any:
    """Returns the plain model that is to be loaded from it."""
    size = sum(each.nbytes for each in model.parameters())
    shards = {"max_shard_size": size // 8} if "shards" in options else {}
    (model.base_model if "saved_as" in options else model).save_pretrained(folder, **shards)
    model = model.base_model if "loaded_as" in options else model
    if not (which := options.get("quantization")):
        return model
    settings = compressed_settings(which)
    given = {} if settings else {"quantization_config": quantization_config(which)}
    model = type(model).from_pretrained(folder, device_map="cpu", **given)
    shutil.rmtree(folder)
    if settings:
        save_compressed(model, folder, settings, shards)
        return type(model).from_pretrained(folder, device_map="cpu")
    model.save_pretrained(folder, **shards)
    return model


def compressed_settings(which: Any) -> dict[str, Any] | None:
    """None for a method other than compressed-tensors."""
    settings = _COMPRESSED if which == "compressed-int8" else which
    return (
        settings if isinstance(settings, dict) and settings["quant_method"] == "compressed-tensors" else None
    )


def fitted_config(settings: dict[str, Any]) -> Any:
    """With groups that fit a shrunk layer."""
    from compressed_tensors.quantization import QuantizationConfig

    config = QuantizationConfig(**settings | {"quantization_status": "frozen"})
    for scheme in config.config_groups.values():
        for each in filter(None, (scheme.weights, scheme.input_activations)):
            each.group_size = each.group_size and min(each.group_size, 32)
            each.block_structure = each.block_structure and [16, 16]
    return config


def save_compressed(model: Any, folder: str, settings: dict[str, Any], shards: dict[str, int]) -> None:
    """With scales that fit the weights."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import apply_quantization_config

    apply_quantization_config(model, fitted_config(settings))
    for layer in model.modules():
        for name, value in (
            layer.named_parameters(recurse=False) if hasattr(layer, "quantization_scheme") else ()
        ):
            if name.endswith("_scale"):
                value.data.fill_(float(layer.weight.abs().max()) / 7 if name == "weight_scale" else 1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, **shards)
    compressor.update_config(folder)


def quantization_config(which: Any) -> Any:
    """`which` is the value of an option, or a checkpoint's own settings."""
    if isinstance(which, dict):
        is_torchao = which["quant_method"] == "torchao"
        return (transformers.TorchAoConfig if is_torchao else transformers.BitsAndBytesConfig).from_dict(
            {**which}
        )
    if which == "torchao-int8":
        from torchao.quantization import Int8WeightOnlyConfig

        return transformers.TorchAoConfig(Int8WeightOnlyConfig(version=2))
    if which == "bnb-nf4":
        return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return transformers.BitsAndBytesConfig(load_in_8bit=True)
