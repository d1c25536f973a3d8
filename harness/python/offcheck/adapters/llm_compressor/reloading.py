"""Loading what `oneshot` has saved. That is meant for vLLM, and transformers reads most of it."""

import re
from contextlib import nullcontext, suppress
from typing import Any

import torch
import transformers

from offcheck import Declined
from offcheck.adapters.llm_compressor import recipes
from offcheck.adapters.llm_compressor.loading import forget_conversions

# What transformers has no place for: the zero points of attention, and the rotations of a forward.
_FOR_VLLM = r"\.[qkv]_zero_point$|\.(v|u|R\d)_\w+\.weight$"


def splitting_experts(cls: Any) -> Any:
    with suppress(ImportError):
        from llmcompressor.modeling.moe.linearize import load_quantizable_moe

        return load_quantizable_moe(cls)
    return nullcontext()


def reload(cls: Any, dtype: torch.dtype, options: dict[str, Any], folder: str) -> tuple[Any, dict[str, Any]]:
    scheme, config = recipes.scheme_of(options), transformers.AutoConfig.from_pretrained(folder)
    if options.get("also") == "embeddings" or (options.get("cache") == "kv" and not scheme):
        raise Declined("transformers loads no quantized embeddings, and no cache that is quantized alone")
    quantizes = scheme or "cache" in options
    if not quantizes and not vars(config).get("quantization_config", {}).get("sparsity_config"):
        # It only lists rotations, and transformers takes it to quantize.
        vars(config).pop("quantization_config", None)
    elif quantizes and config.sub_configs and "quantization_config" in vars(config):
        # It names the layers of a model with a tower as the files do, and transformers has other names.
        config.quantization_config["ignore"] = recipes.ignored(options)
    # It unpacks NVFP4 to bfloat16, whatever the model has.
    given = {"config": config, "dtype": torch.bfloat16 if scheme == "NVFP4" else dtype, "device_map": "cpu"}
    report: dict[str, Any] = {}

    class Loader:
        @classmethod
        def from_pretrained(_, *args: Any, **kwargs: Any) -> Any:
            model, said = cls.from_pretrained(*args, **kwargs, output_loading_info=True)
            report.update(said)
            return model

    # Quantized experts fit only the layers that the library splits them into.
    with splitting_experts(Loader) if quantizes else nullcontext():
        model = Loader.from_pretrained(folder, **given)
    forget_conversions()
    if any(name.endswith("experts.down_proj") for name in report["missing_keys"]) and any(
        ".experts.0." in name for name in report["unexpected_keys"]
    ):
        raise Declined("transformers cannot join the experts of this type once they have been split")
    unused = [name for name in report["unexpected_keys"] if not re.search(_FOR_VLLM, name)]
    return model, report | {"unexpected_keys": unused}
