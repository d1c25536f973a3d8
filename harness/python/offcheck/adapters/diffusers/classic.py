"""A generated model in a pipeline."""

from typing import Any

from diffusers import DiffusionPipeline
from torch import Tensor

from offcheck.adapters.diffusers.parts import ForeignHead, ForeignNet, OwnHead, own_net


class Pipeline(DiffusionPipeline):  # type: ignore[misc]
    model_cpu_offload_seq = "first->second"

    def __init__(self, first: Any, second: Any) -> None:
        super().__init__()
        self.register_modules(first=first, second=second)

    def __call__(self, x: Tensor) -> Any:
        # As the library's own pipelines do with their latents.
        latents = x.to(self._execution_device)
        result = self.second(latents + self.first(latents))
        self.maybe_free_model_hooks()
        return result.cpu()


def pipeline(**design: Any) -> Pipeline:
    return Pipeline(own_net(**design), OwnHead())


def foreign_pipeline(**design: Any) -> Pipeline:
    return Pipeline(ForeignNet(**design), ForeignHead())
