"""The steps that any real model can take, and the calls around them."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


def arguments(function: Callable[..., Any], offered: Mapping[str, Any], skip: int = 0) -> dict[str, Any]:
    """What the function's parameters name, after the first `skip` of them."""
    return {
        name: offered[name] for name in list(inspect.signature(function).parameters)[skip:] if name in offered
    }


def root_of(model: Any) -> nn.Module:
    """The model, or for a pipeline a module that has its components."""
    if isinstance(model, nn.Module):
        return model
    return nn.ModuleDict(
        {name: part for name, part in model.components.items() if isinstance(part, nn.Module)}
    )


def blocks_of(model: Any) -> list[str]:
    """The classes that the model, or any model in it, says must not be split."""
    declared = (getattr(module, "_no_split_modules", None) or () for module in root_of(model).modules())
    return sorted({name for names in declared for name in names})


def loader_of(model: Any) -> Any:
    """The class whose `from_pretrained` gives it. A type that borrows its class needs an Auto class."""
    if not hasattr(model, "config_class") or type(model.config) is model.config_class:
        return type(model)
    import transformers

    autos = (getattr(transformers, name) for name in dir(transformers) if name.startswith("AutoModel"))
    fitting = (each for each in autos if each._model_mapping.get(type(model.config), None) is type(model))
    return next(fitting, type(model))


def pretrained(cls: Any, checkpoint: str, dtype: torch.dtype | str, **given: Any) -> Any:
    if hasattr(cls, "config_name"):  # It is diffusers'.
        return cls.from_pretrained(checkpoint, torch_dtype=dtype)
    if any(b'"quantization_config"' in file.read_bytes() for file in Path(checkpoint).glob("config.json")):
        given["device_map"] = "cpu"  # By default it would go to a GPU.
    return cls.from_pretrained(checkpoint, dtype=dtype, **given)


def dtype_of(model: Any) -> torch.dtype:
    dtypes = (each.dtype for each in root_of(model).parameters())
    return next((each for each in dtypes if each.is_floating_point and each.itemsize > 1), torch.float32)


def copied(model: Any, dtype: torch.dtype) -> Any:
    return in_dtype(copy.deepcopy(model), dtype)


def in_dtype(model: Any, dtype: torch.dtype) -> Any:
    return model if dtype == dtype_of(model) else model.to(dtype)


def moved(inputs: Any, device: str, dtype: torch.dtype) -> Any:
    """A copy, since a model may write to its inputs."""
    if isinstance(inputs, Tensor):
        return inputs.to(device, dtype if inputs.dtype == torch.float32 else None, copy=True)
    if isinstance(inputs, Mapping):
        return {name: moved(each, device, dtype) for name, each in inputs.items()}
    if type(inputs) in (list, tuple):
        return type(inputs)(moved(each, device, dtype) for each in inputs)
    return copy.deepcopy(inputs)


def tensors_in(value: Any, path: str = "", scalars: bool = True) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(item, f"{path}.{key}".lstrip("."), scalars)
    elif scalars and isinstance(value, (int, float, str)):
        yield path, torch.tensor([*value.encode()] if isinstance(value, str) else value, dtype=torch.float64)
    elif hasattr(value, "__array_interface__"):
        import numpy

        yield path, torch.from_numpy(numpy.array(value))
    # A cache shows in the next step's output. An object may hold itself.
    elif (
        hasattr(value, "__dict__")
        and not callable(value)
        and "Cache" not in type(value).__name__
        and path.count(".") < 6
    ):
        yield from tensors_in(vars(value), path, scalars)


def forward(model: Any, inputs: Mapping[str, Any]) -> Any:
    return model(**inputs)


def on_device(model: Any, device: str) -> Any:
    """Some quantized models refuse any move."""
    return model if device == "cpu" and getattr(model, "is_quantized", False) else model.to(device)


def state_of(model: Any) -> dict[str, Tensor]:
    return root_of(model).state_dict()


def saved_in(folder: str) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def reloaded(model: Any, folder: str) -> dict[str, Tensor]:
    if Path(folder, "adapter_config.json").exists():
        return saved_in(folder)
    torch.manual_seed(2)  # Whatever the checkpoint lacks is drawn at random.
    given = {"device_map": "cpu"} if getattr(model, "is_quantized", False) else {}
    return state_of(loader_of(model).from_pretrained(folder, **given))


def save_pretrained(model: Any, folder: str, options: Mapping[str, Any] | None = None) -> dict[str, Tensor]:
    model.save_pretrained(folder, **options or {})
    return reloaded(model, folder)


def not_restored(model: Any, state: Mapping[str, Tensor]) -> str | None:
    """The first tensor that the reloaded `state` has not kept. A LoRA is saved without its model."""
    if hasattr(model, "get_base_model") or getattr(model, "_hf_peft_config_loaded", False):
        return None

    def is_restored(name: str, value: Tensor) -> bool:
        found = state[name].to(value.device, value.dtype) if name in state else None
        return (
            found is not None
            and found.shape == value.shape
            and bool((found == value).logical_or(value != value).all())
        )

    own = state_of(model).items()
    return next((name for name, value in own if type(value) is Tensor and not is_restored(name, value)), None)


def edited(model: Any, result: Any) -> Any:
    """An edit works in place, or returns the model to go on with."""
    return result if isinstance(result, nn.Module) or hasattr(result, "components") else model


def unchanged(model: Any) -> None:
    """The twin's part in a step that only undoes offloading."""
