"""A generated model in a modular pipeline."""

from typing import Any

from diffusers.modular_pipelines import ComponentSpec, InputParam, ModularPipeline, ModularPipelineBlocks
from torch import Tensor, nn

from offcheck.adapters.diffusers.parts import ForeignHead, ForeignNet, OwnHead, own_net


class Denoise(ModularPipelineBlocks):  # type: ignore[misc]
    @property
    def expected_components(self) -> list[Any]:
        return [ComponentSpec("first", nn.Module), ComponentSpec("second", nn.Module)]

    @property
    def inputs(self) -> list[Any]:
        return [InputParam("x")]

    def __call__(self, components: Any, state: Any) -> Any:
        # As the library's own blocks do with their latents.
        latents = state.get("x").to(components._execution_device)
        state.set("result", components.second(latents + components.first(latents)).cpu())
        return components, state


class Modular(ModularPipeline):  # type: ignore[misc]
    def __call__(self, x: Tensor) -> Any:
        return super().__call__(x=x, output="result")


def around(first: nn.Module, second: nn.Module) -> Modular:
    made = Modular(blocks=Denoise())
    made.register_components(first=first, second=second)
    return made


def modular_pipeline(**design: Any) -> Modular:
    return around(own_net(**design), OwnHead())


def foreign_modular_pipeline(**design: Any) -> Modular:
    return around(ForeignNet(**design), ForeignHead())
