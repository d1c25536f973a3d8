"""All that is needed to build a model again, as data that a case file can hold."""

import json
from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import nn

from offcheck.wire import Json

QUANTIZERS = ("bitsandbytes", "torchao", "compressed-tensors")
"""The methods with which a shrunk model can be quantized, with no data and no GPU."""


class Unbuildable(Exception):
    """No small form of the model runs. The message is the reason for which it is skipped."""


@dataclass(frozen=True)
class Recipe:
    library: str
    """The package in `offcheck.models` whose `build` makes it."""
    architecture: str
    """The name of its class in that library."""
    config: Json
    """The settings that differ from the class's defaults."""
    inputs: Json
    """The keyword arguments of a call, as `make_inputs` reads them."""
    weights: str | None = None
    """At full size, the hub id or folder that it is loaded from. `config` is then empty."""
    dtype: str = "float32"
    """The one that the library loads it in unless told otherwise. `auto` leaves that to the weights."""
    generation: Json | None = None
    """How its `generation_config.json` says to choose tokens."""
    quantization: Json | None = None
    """Its `quantization_config`, with which the small model is quantized too."""
    lora: Json | None = None
    """The `adapter_config.json` of the LoRA that goes on it. At full size, `weights` is its file."""

    def text(self) -> str:
        return json.dumps({key: value for key, value in asdict(self).items() if value is not None})


def check_plain(config: Json, quantizers: Collection[str] = ()) -> None:
    """Refuses a configuration whose model is not the one that its library's class builds from the rest."""
    if quantization := config.get("quantization_config") or config.get("compression_config"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        if method not in quantizers:
            raise Unbuildable(
                f"it is quantized{f' with {method}' * bool(method)}, and without that it would be another "
                f"model. offcheck can quantize only transformers' models, with one of {', '.join(QUANTIZERS)}"
            )
    if any(str(name).startswith(("AutoModel", "AutoConfig")) for name in config.get("auto_map") or ()):
        raise own_code("its `auto_map` names")
    for part in config.values():
        if isinstance(part, dict):
            check_plain(part)


def own_code(what: str) -> Unbuildable:
    return Unbuildable(
        f"{what} its own code, which offcheck never runs, and without that it would be another model. "
        "To test it, load it in a function: --model FILE.py:FUNCTION"
    )


def make_inputs(spec: Any) -> Any:
    """{"randn": SHAPE} and {"tensor": VALUES} are tensors, and {"picture": SIDE} is an image of noise."""
    if isinstance(spec, list):
        return [make_inputs(each) for each in spec]
    if not isinstance(spec, dict):
        return spec
    if "randn" in spec:
        return torch.randn(spec["randn"], generator=torch.Generator().manual_seed(sum(spec["randn"])))
    if "tensor" in spec:
        return torch.tensor(spec["tensor"])
    if "picture" in spec:
        from PIL import Image

        side, generator = spec["picture"], torch.Generator().manual_seed(0)
        return Image.fromarray(torch.randint(256, (side, side, 3), generator=generator).byte().numpy())
    return {name: make_inputs(each) for name, each in spec.items()}


def fill(model: nn.Module) -> None:
    """Many tensors start as zeros or ones, which would hide a lost value."""
    generator = torch.Generator().manual_seed(0)
    for tensor in {id(each): each for each in model.state_dict(keep_vars=True).values()}.values():
        if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
            noise = 0.05 * torch.randn(tensor.shape, generator=generator)
            # A buffer may be a variance.
            tensor.data.add_(noise if isinstance(tensor, nn.Parameter) else noise.abs())
