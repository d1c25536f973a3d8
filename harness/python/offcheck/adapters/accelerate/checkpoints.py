"""The same checkpoint in the other forms that accelerate reads."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file, save_file


@contextmanager
def rewritten(checkpoint: Path, pickled: bool) -> Iterator[Path]:
    """The same names, values and shards, as pickles or as safetensors without metadata."""
    save, whole = (torch.save, "pytorch_model.bin") if pickled else (save_file, "model.safetensors")
    with TemporaryDirectory() as name:
        folder = Path(name)
        if checkpoint.suffix != ".json":
            save(_apart(checkpoint), folder / whole)
            yield folder / whole
            return
        shards = json.loads(checkpoint.read_text())["weight_map"]
        for shard in set(shards.values()):
            save(_apart(checkpoint.parent / shard), folder / f"{shard}.{whole}")
        index = folder / f"{whole}.index.json"
        index.write_text(
            json.dumps({"weight_map": {key: f"{shard}.{whole}" for key, shard in shards.items()}})
        )
        yield index


def _apart(file: Path) -> dict[str, torch.Tensor]:
    """As read, they are views of one mapping, which `torch.save` would keep or refuse."""
    return {name: tensor.clone() for name, tensor in load_file(file).items()}
