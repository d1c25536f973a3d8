"""llm-compressor's `oneshot`, on a model of transformers whose weights rest anywhere."""

from collections.abc import Collection
from contextlib import AbstractContextManager

import llmcompressor
from llmcompressor.core import reset_session
from torch import nn

from offcheck import Adapter, Step, Stored
from offcheck.adapters.compressed_tensors import CompressedTensors
from offcheck.adapters.llm_compressor.compressing import (
    OPTIONS,
    oneshot,
    oneshot_in_place,
    suits,
    takes_tokens,
)
from offcheck.adapters.llm_compressor.loading import WAYS, forget_conversions

# Earlier ones do not leave offloading to compressed-tensors' caches.
SUPPORTED_RELEASES = {"llmcompressor": ">=0.10.0"}

llmcompressor.logger.remove()


class LlmCompressor(Adapter):
    """What counts is the checkpoint that it saves. compressed-tensors does its offloading."""

    name = "llm-compressor"
    version = llmcompressor.__version__
    packages: Collection[str] = ("llmcompressor", "compressed_tensors", "transformers", "accelerate")
    offloading_code: Collection[str] = (
        "llmcompressor/pipelines/*/pipeline.py",
        "llmcompressor/transformers/compression/compressed_tensors_utils.py",
    )
    claims: Collection[str] = (
        *("accepts-valid", "same-output", "same-state.values"),
        *("round-trip.saved", "round-trip.ties-once", "round-trip.loaded", "round-trip.untouched"),
    )
    ways = WAYS
    offloads = False
    ranks = True
    own_steps = (
        Step(
            oneshot,
            oneshot_in_place,
            options=OPTIONS,
            applies=takes_tokens,
            saves=True,
            crossed=("pipeline=sequential", "pipeline=basic"),
            suits=suits,
        ),
    )
    # Plain layers, experts, and a vision tower.
    models = ("type:llama", "type:qwen3_moe", "type:qwen2_vl")
    _offloader = CompressedTensors()

    def stored(self, model: nn.Module, tensor: str) -> Stored | None:
        return self._offloader.stored(model, tensor)

    def inspecting(self, model: nn.Module) -> AbstractContextManager[object]:
        return self._offloader.inspecting(model)

    def reset(self) -> None:
        self._offloader.reset()
        reset_session()
        forget_conversions()
