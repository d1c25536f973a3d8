"""How diffusers offloads generated models and pipelines, and what it does not promise of them."""

import sys
from typing import Any

import torch
from torch import nn

from offcheck import Declined, Generated, Kind, Step, Way
from offcheck.adapters.diffusers.real import (
    IN_GROUPS,
    group_block,
    group_leaf,
    offload_models,
    offload_sequentially,
    remove,
)
from offcheck.adapters.trees import AFTER_COMPILING
from offcheck.models import adapted
from offcheck.models.generated.compiling import compile_blocks, compile_whole
from offcheck.models.steps import state_of, unchanged


def device_arguments(device: str, options: dict[str, Any]) -> dict[str, Any]:
    return {"gpu_id": torch.device(device).index} if "gpu_id" in options else {"device": device}


def by_model(model: Any, device: str, options: dict[str, Any]) -> Any:
    model.enable_model_cpu_offload(**device_arguments(device, options))
    return model


def by_layer(model: Any, device: str, options: dict[str, Any]) -> Any:
    model.enable_sequential_cpu_offload(**device_arguments(device, options))
    return model


def managed(model: Any, device: str, options: dict[str, Any]) -> Any:
    from diffusers import ComponentsManager

    manager = ComponentsManager()
    for name, component in model.components.items():
        manager.add(name, component)
    # With more than the device has in reserve, each model has to make room.
    manager.enable_auto_cpu_offload(
        device, **{"memory_reserve_margin": "9999GB"} if "no-room" in options else {}
    )
    model.manager = manager
    return model


def unmanage(model: Any) -> None:
    model.manager.disable_auto_cpu_offload()


def loaded(model: Any, folder: str, **options: Any) -> Any:
    if not hasattr(model.first, "save_pretrained"):
        raise Declined("only diffusers' own models are loaded here")
    for part in map(type, model.components.values()):
        # `from_pretrained` looks for a class in its module, which a script that is not run as a file lacks.
        setattr(sys.modules[part.__module__], part.__name__, part)
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder, **options)


def load_on_device(model: Any, folder: str) -> Any:
    from diffusers.pipelines import pipeline_utils

    if "cuda" not in pipeline_utils.SUPPORTED_DEVICE_MAP:
        raise Declined("this release takes no device as a pipeline's `device_map`")
    return loaded(model, folder, device_map="cuda")


def balanced(model: Any, folder: str) -> Any:
    return loaded(model, folder, device_map="balanced")


def balance_and_reset(model: Any, folder: str) -> Any:
    model = balanced(model, folder)
    model.reset_device_map()
    return model


def reset_device_map(model: Any) -> None:
    model.reset_device_map()


def move_to_device(model: Any, device: str) -> None:
    model.to(device)


def offload_elsewhere(model: Any, device: str) -> None:
    index = (torch.device(device).index + 1) % torch.cuda.device_count()
    model.enable_model_cpu_offload(device=f"cuda:{index}")


def execution_device(model: Any) -> str:
    return str(torch.empty(0, device=model._execution_device).device)


def _is_classic(model: Any) -> bool:
    return hasattr(model, "enable_model_cpu_offload")


def _is_modular(model: Any) -> bool:
    return not isinstance(model, nn.Module) and not _is_classic(model)


class _Removal(Step):
    """Other steps are named after their functions."""

    name = "remove"


_MOVED, _WHERE = Step(move_to_device, unchanged), Step(execution_device)
_LOADED = (Step(load_on_device, loaded), Step(balance_and_reset, loaded))
_WRAPPED = (Step(compile_whole), Step(compile_blocks))
_OFFLOADED = tuple(
    Step(each, unchanged) for each in (offload_models, offload_sequentially, offload_elsewhere)
)
_BEFORE_HOOKS = (_MOVED, *_LOADED, *_OFFLOADED, *_WRAPPED)
_OF_MODULES = (Step(adapted.read_state, state_of), Step(adapted.remove, unchanged))


def _way(name: str, place: Any, applies: Any, steps: tuple[Step, ...], **more: Any) -> Way:
    return Way(name, place, steps, applies, needs_accelerator=True, **more)


def _groups(suffix: str, applies: Any, steps: tuple[Step, ...], **more: Any) -> list[Way]:
    levels = {"group-leaf": group_leaf, "group-block": group_block}
    return [_way(name + suffix, place, applies, steps, **more) for name, place in levels.items()]


_HOME = __name__.rpartition(".")[0]
GENERATED = Generated(
    unpromised={
        **AFTER_COMPILING,
        "sequential offloading makes parameters anew, and nothing is documented for their attributes": (
            "+* same-state.metadata sequential|before-offload-sequentially"
        ),
        "offloading torchao's tensors to disk is refused as not supported": "torchao-* disk ValueError",
        "offloading a wrapper subclass to disk is refused as not supported": "wrapper-subclass disk",
        "sequential offloading makes a parameter anew as `cls(value, requires_grad)`": (
            "wrapper-subclass sequential|before-offload-sequentially TypeError"
        ),
        "a leaf's weights are loaded by calling it, and nothing calls a list of parameters": (
            "parameter-list|parameter-dict group-leaf*|sequential|before-offload-sequentially "
            "accepts-valid.no-error|same-output.*"
        ),
        "the hooks that load weights are kept out of compilation on purpose": "compile-fullgraph Unsupported",
        "managed models are documented to stay on the device until another needs the room": (
            "managed bounded-memory.leak"
        ),
    },
    kinds=(
        Kind("diffusers-model", "host", f"{_HOME}.parts:own_net"),
        Kind("pipeline", "host", f"{_HOME}.classic:pipeline"),
        Kind("foreign-pipeline", "host", f"{_HOME}.classic:foreign_pipeline", "pipeline"),
        Kind("modular-pipeline", "host", f"{_HOME}.modular:modular_pipeline", "pipeline"),
        Kind(
            "foreign-modular-pipeline",
            "host",
            f"{_HOME}.modular:foreign_modular_pipeline",
            "modular-pipeline",
        ),
    ),
    ways=(
        *_groups(
            "", lambda model: isinstance(model, nn.Module), _OF_MODULES, before=(_MOVED,), options=IN_GROUPS
        ),
        *_groups(
            "-pipeline",
            _is_classic,
            (_WHERE,),
            before=(_MOVED, *_LOADED),
            options=(*IN_GROUPS, "exclude_modules"),
        ),
        *_groups("-components", _is_modular, (_WHERE,), before=(_MOVED,), options=IN_GROUPS),
        _way(
            "model", by_model, _is_classic, (_WHERE, Step(remove)), before=_BEFORE_HOOKS, options=("gpu_id",)
        ),
        _way(
            "sequential",
            by_layer,
            _is_classic,
            (_WHERE, Step(remove)),
            before=_BEFORE_HOOKS,
            options=("gpu_id",),
        ),
        _way("balanced", balanced, _is_classic, (_Removal(reset_device_map),), plain=loaded),
        _way(
            "managed",
            managed,
            _is_modular,
            (_WHERE, _Removal(unmanage)),
            before=(_MOVED,),
            options=("no-room",),
        ),
    ),
)
