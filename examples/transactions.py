"""Transactions on weights that accelerate has offloaded. docs/reference/adapter-api.md is the guide."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

from accelerate.utils import OffloadedWeightsLoader, PrefixedDataset
from offcheck import Refused
from offcheck.adapters.accelerate import Accelerate
from offcheck.adapters.trees import lineage, owner
from safetensors.torch import save
from torch import Tensor, nn


@dataclass(eq=False)
class Weight:
    """One logical parameter, which all of its names share."""

    writes: int = 0
    file: Path | None = None


@dataclass
class Transaction:
    name: str
    weight: Weight
    writes: int
    overwritten: Tensor | None = None


def weights(model: nn.Module) -> dict[str, Weight]:
    """The weight behind each name. Offloading hides ties, so they are noted on the modules before it."""
    found, by_identity = {}, dict[int, Weight]()
    for name, parameter in model.named_parameters(remove_duplicate=False):
        module, key = owner(model, name)
        noted = vars(module).setdefault("_weights", {})
        found[name] = noted.setdefault(key, by_identity.setdefault(id(parameter), Weight()))
    return found


def stores(model: nn.Module, name: str) -> Iterator[tuple[Any, str]]:
    """Each store that a hook loads the name from, and its key there. A shared module has several."""
    for module, path in lineage(model, name):
        hooks: list[Any] = [vars(module).get("_hf_hook")]
        for hook in hooks:
            hooks += getattr(hook, "hooks", [])
            store, key = getattr(hook, "weights_map", None), path
            while isinstance(store, PrefixedDataset):
                store, key = store.dataset, store.prefix + key
            if store is not None and (hook.place_submodules or "." not in path):
                yield store, key


def read(model: nn.Module, name: str) -> Tensor:
    slot = model.get_parameter(name)
    value: Tensor = next((store[key] for store, key in stores(model, name)), slot)
    return value.detach().to("cpu", slot.dtype, copy=True)


def copies_of(model: nn.Module, weight: Weight) -> tuple[list[Tensor], list[tuple[Any, str]]]:
    """Wherever the weight is kept: tensors in modules and in memory stores, and keys of disk stores."""
    tensors, on_disk = list[Tensor](), []
    for name in (name for name, each in weights(model).items() if each is weight):
        tensors.append(model.get_parameter(name))
        for store, key in stores(model, name):
            if isinstance(store, OffloadedWeightsLoader) and key not in store.state_dict:
                on_disk.append((store, key))
            else:
                tensors.append(store[key])
    return [tensor.detach() for tensor in tensors if not tensor.is_meta], on_disk


def new_file(folder: str, value: Tensor) -> Path:
    file = Path(folder, f"{uuid4()}.safetensors")
    try:
        file.write_bytes(save({"value": value.cpu().contiguous()}))
    except OSError:
        file.unlink(missing_ok=True)
        raise
    return file


def write(model: nn.Module, weight: Weight, value: Tensor) -> None:
    tensors, on_disk = copies_of(model, weight)
    # First, all that can fail. None of it shows in the model.
    staged = [value.to(tensor.device, copy=True) for tensor in tensors]
    file = new_file(on_disk[0][0].save_folder, value) if on_disk else None
    # Then what cannot: copies within a device, and entries of an index in memory.
    for tensor, new in zip(tensors, staged, strict=True):
        tensor.copy_(new)
    for store, key in on_disk:
        store.index[key] = {"safetensors_file": str(file), "weight_name": "value"}
    if weight.file:
        weight.file.unlink(missing_ok=True)
    weight.file, weight.writes = file, weight.writes + 1


class Transactions(Accelerate):
    # The name stays "accelerate", so accelerate's known failures still apply.
    claims = (
        *Accelerate.claims,
        *("atomic-commit.isolated", "atomic-commit.applied", "atomic-commit.no-trace"),
        *("atomic-commit.in-scope", "rollback-restores", "ties-hold.write", "fails-closed"),
        *("recovers.surgery", "recovers.memory", "recovers.next-step"),
    )
    # With nothing said about accelerate's own steps, faults go only into commits and rollbacks.
    advisories = tuple(each for each in Accelerate.advisories if not each.startswith(("recovers", "fails")))
    # accelerate refuses an incomplete map with a plain ValueError, which `fails-closed` would not accept.
    accepts = ({*Accelerate.accepts} - {"incomplete-map"}) | {"tied-write", "write-in-scope", "write-fault"}
    copies = False  # a copy would share the files on disk

    def dispatch(self, model: nn.Module, *arguments: Any) -> None:
        weights(model)
        super().dispatch(model, *arguments)

    def offload(self, model: nn.Module, *arguments: Any) -> None:
        weights(model)
        super().offload(model, *arguments)

    def load(self, model: nn.Module, *arguments: Any) -> None:
        weights(model)
        super().load(model, *arguments)

    def checkout(self, model: nn.Module, tensor: str) -> tuple[Transaction, Tensor]:
        if not model.get_parameter(tensor).is_floating_point():
            raise Refused("packed")
        weight = weights(model)[tensor]
        return Transaction(tensor, weight, weight.writes), read(model, tensor)

    def commit(self, model: nn.Module, transaction: Transaction, value: Tensor) -> None:
        old = read(model, transaction.name)
        if value.shape != old.shape:
            raise Refused("wrong-shape")
        if not value.is_floating_point():
            raise Refused("not-float")
        write(model, transaction.weight, value.detach().to(old.dtype))
        transaction.overwritten, transaction.writes = old, transaction.weight.writes

    def rollback(self, model: nn.Module, transaction: Transaction) -> None:
        if transaction.overwritten is None:
            return
        if transaction.writes != transaction.weight.writes:
            raise Refused("superseded")
        write(model, transaction.weight, transaction.overwritten)
        transaction.overwritten = None
