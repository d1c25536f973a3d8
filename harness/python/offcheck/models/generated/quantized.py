"""The layers of torchao and bitsandbytes. Neither package is imported until one is made."""

from typing import Any

import torch
from torch import nn

from offcheck.models.generated.layers import WIDTH, plain


def by_torchao(layer: nn.Module, config: Any) -> nn.Module:
    from torchao.quantization import quantize_

    quantize_(layer, config)
    return layer


def torchao_int8(stem: nn.Linear) -> nn.Module:
    from torchao.quantization import Int8WeightOnlyConfig

    return by_torchao(plain(stem), Int8WeightOnlyConfig(version=2))


def torchao_dynamic(stem: nn.Linear) -> nn.Module:
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig

    return by_torchao(plain(stem), Int8DynamicActivationInt8WeightConfig(version=2))


def torchao_int4(stem: nn.Linear) -> nn.Module:
    from torchao.quantization import IntxWeightOnlyConfig

    return by_torchao(plain(stem), IntxWeightOnlyConfig(torch.int4))  # type: ignore[attr-defined]


def torchao_float8(stem: nn.Linear) -> nn.Module:
    from torchao.quantization import Float8WeightOnlyConfig

    return by_torchao(plain(stem), Float8WeightOnlyConfig())


def bnb_int8(stem: nn.Linear) -> Any:
    from bitsandbytes.nn import Linear8bitLt

    # Moving is what quantizes it.
    return Linear8bitLt(WIDTH, WIDTH, has_fp16_weights=False).to("cpu")


def bnb_4bit(stem: nn.Linear) -> Any:
    from bitsandbytes.nn import Linear4bit

    # It stays in training mode, as in evaluation some CPUs would repack its weight.
    return Linear4bit(WIDTH, WIDTH, quant_type="nf4").to("cpu")
