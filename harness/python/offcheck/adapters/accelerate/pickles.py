"""Checkpoints for releases of accelerate from before safetensors, which read only `torch.save` files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch


@contextmanager
def as_pickles(checkpoint: Path) -> Iterator[Path]:
    """The same names, values and shards, in a temporary folder."""
    from safetensors.torch import load_file

    with TemporaryDirectory() as name:
        folder = Path(name)
        if checkpoint.suffix != ".json":
            torch.save(load_file(checkpoint), folder / "model.bin")
            yield folder / "model.bin"
            return
        shards = json.loads(checkpoint.read_text())["weight_map"]
        for shard in set(shards.values()):
            torch.save(load_file(checkpoint.parent / shard), folder / f"{shard}.bin")
        index = folder / "model.bin.index.json"
        index.write_text(json.dumps({"weight_map": {key: f"{shard}.bin" for key, shard in shards.items()}}))
        yield index
