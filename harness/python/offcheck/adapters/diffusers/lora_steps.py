"""The life of a LoRA on a real pipeline or model of diffusers."""

from contextlib import suppress
from typing import Any

import torch

from offcheck import Declined, Step


def denoiser_of(model: Any) -> str:
    """Its name in a pipeline. A model is its own."""
    return next((each for each in ("transformer", "unet") if getattr(model, "components", {}).get(each)), "")


def layers_of(model: Any) -> list[tuple[str, Any]]:
    """The first two that project values, if the model takes a LoRA."""
    part = denoiser_of(model)
    if not hasattr(model, "load_lora_weights" if part else "load_lora_adapter"):
        return []
    modules = (getattr(model, part) if part else model).named_modules(prefix=part)
    return [(path, it) for path, it in modules if path.endswith("to_v") and hasattr(it, "in_features")][:2]


def load(model: Any, name: str, dora: bool = False, misfit: bool = False) -> None:
    """A random LoRA."""
    state, generator = {}, torch.Generator().manual_seed(len(name))
    for path, layer in layers_of(model):
        state[f"{path}.lora_A.weight"] = torch.randn(2, layer.in_features, generator=generator)
        state[f"{path}.lora_B.weight"] = torch.randn(
            layer.out_features, 2, *[3] * misfit, generator=generator
        )
        if dora:
            state[f"{path}.lora_magnitude_vector"] = torch.rand(layer.out_features, generator=generator).add(
                1
            )
    if denoiser_of(model):
        model.load_lora_weights(state, adapter_name=name)
    else:
        model.load_lora_adapter(state, prefix=None, adapter_name=name)


def load_lora(model: Any, options: dict[str, Any]) -> None:
    load(model, "first", dora=options.get("method") == "DoRA")


def load_second(model: Any) -> None:
    load(model, "second")


def load_misfit(model: Any) -> None:
    """A LoRA of the wrong shape is refused, and the user goes on."""
    with suppress(RuntimeError, ValueError):
        load(model, "misfit", misfit=True)
        raise Declined("the LoRA was not refused")


def switch(model: Any) -> None:
    model.set_adapters(["first", "second"], [0.5, 2.0])


def fuse(model: Any) -> None:
    model.fuse_lora()


def unfuse(model: Any) -> None:
    model.unfuse_lora()


def unload(model: Any) -> None:
    (model.unload_lora_weights if hasattr(model, "components") else model.unload_lora)()


def _takes_one(model: Any) -> bool:
    return bool(layers_of(model))


_LOAD = Step(load_lora, options=("method=DoRA",), applies=_takes_one)
_SECOND, _FUSE = Step(load_second, after=_LOAD), Step(fuse, after=_LOAD)
STEPS = (
    _LOAD,
    _FUSE,
    Step(unfuse, after=_FUSE),
    Step(unload, after=_LOAD),
    _SECOND,
    Step(switch, after=_SECOND),
    Step(load_misfit, applies=_takes_one),
)
