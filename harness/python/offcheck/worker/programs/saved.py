"""The tensors in the files that a program has written."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from offcheck.models.steps import tensors_in
from offcheck.wire import Json
from offcheck.worker.real.digests import summary

_OF_TORCH, _OF_NUMPY = (".bin", ".pt", ".pth", ".ckpt"), (".npy", ".npz")
SUFFIXES = (".safetensors", *_OF_TORCH, *_OF_NUMPY)


def in_folder(folder: Path, place: str, ties: Mapping[str, str], files: str = "**/*") -> list[Json]:
    """Each is named `TENSOR in PLACE`. Neither its shard nor the name that a tie is saved under matters."""
    found: dict[str, Json] = {}
    for file in sorted(folder.glob(files)):
        is_shard = file.suffix == ".safetensors" or file.name.startswith("pytorch_model")
        inside = (file.parent if is_shard else file).relative_to(folder)
        for name, tensor in _read(file):
            described = summary(f"{ties.get(name, name)} in {Path(place, inside)}", tensor, tensor)
            if found.setdefault(described["name"], described) != described:
                found[f"{name} apart"] = described | {"name": f"{name} in {Path(place, inside)}, untied"}
    return [*found.values()]


def _read(file: Path) -> Iterator[tuple[str, Tensor]]:
    """Nothing if it cannot be read, so that all of it is missing if the other side's can."""
    with suppress(Exception):
        if file.suffix == ".safetensors":
            from safetensors.torch import load_file

            yield from sorted(load_file(file).items())
        elif file.suffix in _OF_TORCH:
            # The program has just written it, and this is still its own process.
            loaded = torch.load(file, map_location="cpu", weights_only=False)
            yield from _tensors(loaded.state_dict() if isinstance(loaded, torch.nn.Module) else loaded)
        elif file.suffix in _OF_NUMPY:
            import numpy

            arrays = numpy.load(file)
            yield from _tensors(dict(arrays) if file.suffix == ".npz" else arrays)


def _tensors(value: object) -> Iterator[tuple[str, Tensor]]:
    """Plain numbers and strings are left out, since times and paths are among them."""
    return ((name or "the tensor", it) for name, it in tensors_in(value, scalars=False))
