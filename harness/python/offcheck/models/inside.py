"""What a weight holds besides the values that it shows."""

from typing import Any

from torch import Tensor, nn

# The attributes that generated parameters get. transformers sets the first, and Mamba the second.
SET_BY_LIBRARIES = ("_is_hf_initialized", "_no_weight_decay")
ARBITRARY = "note"


def inner_tensors(tensor: Any) -> list[Tensor]:
    """The plain tensors in a wrapper subclass, or else the tensor itself."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    return [each for name in tensor.__tensor_flatten__()[0] for each in inner_tensors(getattr(tensor, name))]


def class_of(tensor: Tensor) -> str:
    attributes = [name for name in (*SET_BY_LIBRARIES, ARBITRARY) if hasattr(tensor, name)]
    return type(tensor).__name__ + f" with {', '.join(attributes)}" * bool(attributes)


def loose_tensors(root: nn.Module) -> dict[str, Tensor]:
    """Those that are neither parameters nor buffers."""
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in root.named_modules(remove_duplicate=False)
        for name, value in vars(module).items()
        if isinstance(value, Tensor)
    }


def scales_of(root: nn.Module, name: str) -> list[Tensor]:
    """bitsandbytes keeps a weight's scales on the weight or on its layer, and moves them between the two."""
    path, _, last = name.rpartition(".")
    layer = root.get_submodule(path)
    if last != "weight" or not type(layer).__module__.startswith("bitsandbytes"):
        return []
    for holder in (layer.weight, layer, getattr(layer, "state", None)):
        if (state := getattr(holder, "quant_state", None)) is not None:
            return [state.absmax, *([state.offset, state.state2.absmax] if state.nested else [])]
        if (scales := getattr(holder, "SCB", None)) is not None:
            return [scales]
    return []
