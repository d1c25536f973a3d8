"""What a script may name. `definitions` copies from here those that it does."""

import copy
import gc
import json
from collections import namedtuple
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

Packed = namedtuple("Packed", "x")
# These four stand in for the classes of the same name that an adapter imports.
Layout = namedtuple("Layout", "buffers preload folder")
Stored = namedtuple("Stored", "tier read loaded", defaults=[None])


class Declined(Exception):
    pass


class Refused(Exception):
    pass


class Shift:
    """A hook of the user's, which adds to the input."""

    def __init__(self, number: int, amount: int) -> None:
        self.number, self.amount = number, amount

    def __call__(self, args: Any, kwargs: Any) -> Any:
        return tree_map(lambda x: x + self.amount, (args, kwargs))


def unpack(x: Any) -> Any:
    return tree_leaves(x)[0]


def residual(x: Tensor, y: Tensor) -> Tensor:
    return x.to(y.device) + y


def has(module: object, path: str) -> bool:
    for name in path.split("."):
        module = getattr(module, name, None)
    return module is not None


def compiled(module: nn.Module) -> Any:
    """Only the wrapper matters here, so nothing is compiled."""
    torch.compiler.set_stance("force_eager")
    return torch.compile(module, backend="eager")


def unwrapped(module: nn.Module) -> nn.Module:
    while isinstance(module, nn.DataParallel) or "_orig_mod" in module._modules:
        (module,) = module.children()
    for name, child in module._modules.items():
        module._modules[name] = None if child is None else unwrapped(child)
    return module


def placed(model: nn.Module, returned: nn.Module | None) -> nn.Module:
    return model if returned is None else returned


def skeleton(model: nn.Module) -> nn.Module:
    """A copy whose parameters are meta, and still tied."""
    meta = {id(p): nn.Parameter(p.to("meta"), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, meta)


def placeholders(model: nn.Module, other_dtype: bool = False) -> nn.Module:
    """A copy whose tensors are meta, and still tied."""
    meta = {}
    for t in (*model.parameters(), *model.buffers()):
        other = torch.bfloat16 if t.dtype == torch.float32 else torch.float32
        empty = t.detach().to("meta", other if other_dtype and t.is_floating_point() else t.dtype)
        meta[id(t)] = nn.Parameter(empty, t.requires_grad) if isinstance(t, nn.Parameter) else empty
    return copy.deepcopy(model, meta)


def write_checkpoint(model: nn.Module, folder: str, shards: list[list[str]]) -> None:
    """One file for each list of names. A name that the model lacks gets any value."""
    from safetensors.torch import save_file

    state, index = model.state_dict(), dict[str, str]()
    for number, names in enumerate(shards):
        tensors = {name: state.get(name, torch.ones(8)).contiguous().clone() for name in names}
        file = f"{number}.safetensors" if len(shards) > 1 else "model.safetensors"
        save_file(tensors, f"{folder}/{file}", {"format": "pt"})
        index |= dict.fromkeys(names, file)
    if len(shards) > 1:
        Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


def checkpoint_in(folder: str) -> Path:
    return [*Path(folder).glob("*.index.json"), *Path(folder).glob("*.safetensors")][0]


def contents(folder: str | Path) -> dict[Path, bytes]:
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


def same(a: Tensor | None, b: Tensor) -> bool:
    if a is None or a.is_meta or (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return torch.equal(a.cpu().double(), b.cpu().double())


def slot_of(adapter: Any, model: nn.Module, name: str) -> Any:
    """What is registered under a name, without loading it."""
    with adapter.inspecting(model):
        return attrgetter(name)(model)


def value_of(adapter: Any, model: nn.Module, name: str) -> Any:
    """The value of a tensor, wherever it rests."""
    with adapter.inspecting(model), suppress(KeyError, FileNotFoundError):
        stored = adapter.stored(model, name)
        return stored.read() if stored else attrgetter(name)(model)


def rests_on(adapter: Any, model: nn.Module, name: str) -> Any:
    with adapter.inspecting(model):
        stored = adapter.stored(model, name)
        return stored.tier if stored else str(attrgetter(name)(model).device)


def role_of(module: nn.Module, name: str) -> str | None:
    if module._parameters.get(name) is not None:
        return "parameter"
    if module._buffers.get(name) is None:
        return None
    return "non-persistent" if name in module._non_persistent_buffers_set else "buffer"


def additions(module: nn.Module) -> list[str]:
    """The hooks and wrappers on a module."""
    found = [name for name in ("_parameters", "_buffers") if not isinstance(vars(module)[name], dict)]
    for name, value in vars(module).items():
        is_own_method = getattr(value, "__func__", None) is getattr(type(module), name, ...)
        if (callable(value) and not is_own_method) or (name.endswith("_hooks") and value):
            found.append(name)
    return found


def target_of(device_map: dict[str, Any], name: str) -> str | None:
    while name and name not in device_map:
        name = name.rpartition(".")[0]
    target = device_map.get(name)
    return f"cuda:{target}" if isinstance(target, int) else target and str(target)


def with_indices(device_map: dict[str, Any]) -> dict[str, int | str]:
    """The map, with a number for each GPU."""
    targets = {name: str(target).removeprefix("cuda:") for name, target in device_map.items()}
    return {name: int(target) if target.isdigit() else target for name, target in targets.items()}


def main_device(device_map: dict[str, Any]) -> torch.device:
    return torch.device(min((each for each in device_map.values() if isinstance(each, int)), default="cpu"))


def input_device(device_map: dict[str, Any]) -> Any:
    """A model on one device has no hook that would move its input."""
    targets = set(device_map.values())
    return targets.pop() if len(targets) == 1 and targets != {"disk"} else "cpu"


def allocated(device: str, when: str = "current") -> Any:
    """Bytes as requested, and not as the allocator rounds them."""
    gc.collect()
    return torch.cuda.memory_stats(device).get(f"requested_bytes.all.{when}", 0)
