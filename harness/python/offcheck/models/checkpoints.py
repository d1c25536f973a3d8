"""Private copies of a user's checkpoint. The code under test is broken, so it never gets the original."""

import fnmatch
import json
import os
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from offcheck.importing import BadInput
from offcheck.models import hub
from offcheck.models.recipe import Unbuildable

_READ_ONLY = "OFFCHECK_READ_ONLY"
"""Folders, each on a line, whose files the worker cannot change. `diskfault.c` enforces it."""
GUARDED = "offcheck keeps a checkpoint's folder read-only, and `model.name_or_path` is a copy"
_COPIES = 3
"""A case has the checkpoint, an offload folder and a saved model."""
_PIPELINE = "model_index.json"
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".onnx", ".ot", ".tflite", ".gguf")
"""No library loads these where there are safetensors."""
_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model")
_TEXTS = ("*.json", "*.txt", "*.model", "*.jinja")


def guard(source: object) -> None:
    """Makes a user's checkpoint read-only for this process, since an edit may know its path."""
    if source and _is_checkpoint(source):
        known = os.environ.get(_READ_ONLY, "").splitlines()
        folders = dict.fromkeys([*known, *(str(each.resolve()) for each in _folders(Path(str(source))))])
        os.environ[_READ_ONLY] = "".join(f"{each}\n" for each in folders)


def copy(source: str, folder: str) -> None:
    """Copies the checkpoint of a folder or a hub id."""
    root = Path(source) if Path(source).is_dir() else _downloaded(source)
    if not _is_checkpoint(root):
        raise BadInput(f"{root.absolute()} has no config.json: run this where `{source}` is the model")
    files = [file for each in _folders(root) for file in _needed_in(each)]
    parent = Path(folder).parent
    needed, free = _COPIES * sum(file.stat().st_size for file in files), shutil.disk_usage(parent).free
    if needed > free:
        raise Unbuildable(
            f"there is no room for a private copy of its weights: that and what is saved from it take "
            f"{needed / 1e9:.2f} GB, and {parent.parent} has {free / 1e9:.2f} GB free. "
            "Set TMPDIR to a larger disk"
        )
    for file in files:
        target = Path(folder, file.relative_to(root))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)
    if root != Path(source):
        _add_tokenizer(source, folder)


def _is_checkpoint(root: object) -> bool:
    return any(os.path.exists(f"{root}/{file}") for file in ("config.json", _PIPELINE))


def _folders(root: Path) -> list[Path]:
    """The checkpoint's own, and those of a pipeline's components, but not a trainer's earlier saves."""
    with suppress(OSError, ValueError, TypeError):
        components = json.loads((root / _PIPELINE).read_bytes())
        return [root, *(each for each in root.iterdir() if each.name in components and each.is_dir())]
    return [root]


def _needed_in(folder: Path) -> list[Path]:
    files = [each for each in folder.iterdir() if each.is_file()]
    is_safe = any(each.name.startswith(_STEMS) and each.suffix == ".safetensors" for each in files)
    return [each for each in files if not (is_safe and each.suffix in _OTHER_WEIGHTS)]


def _downloaded(hub_id: str) -> Path:
    """The hub's cache gets only what `from_pretrained` would put there."""
    from huggingface_hub import hf_hub_download, list_repo_files, try_to_load_from_cache

    if not (address := hub.address_of(hub_id)):
        raise BadInput(f"there is no folder {hub_id}: run this where that is the model")
    at: dict[str, Any] = {"repo_id": address.repository, "revision": address.revision}
    try:
        inside = (name for name in list_repo_files(**at) if name.startswith(address.below("")))
        names = [name.removeprefix(address.below("")) for name in inside]
    except Exception as error:
        for file in (_PIPELINE, "config.json"):
            if isinstance(cached := try_to_load_from_cache(filename=address.below(file), **at), str):
                return Path(cached).parent
        raise Unbuildable(f"the weights of {hub_id} cannot be fetched: {error}") from error

    def matching(patterns: Iterable[str]) -> list[str]:
        return [name for pattern in patterns for name in fnmatch.filter(names, pattern)]

    below = "*/" if _PIPELINE in names else ""
    safe, pickled = (
        matching(
            below + stem + end for stem in _STEMS for end in (kind, f"{kind}.index.json", f"-*-of-*{kind}")
        )
        for kind in (".safetensors", ".bin")
    )
    texts = (
        [_PIPELINE, *(below + each for each in _TEXTS)]
        if below
        else ["config.json", "generation_config.json"]
    )
    files = [
        hf_hub_download(filename=address.below(name), **at) for name in (*matching(texts), *(safe or pickled))
    ]
    return Path(files[0]).parent


def _add_tokenizer(hub_id: str, folder: str) -> None:
    """An edit may load one from `model.name_or_path`. Without the network, it has what the cache had."""
    from huggingface_hub import snapshot_download

    with suppress(Exception), tempfile.TemporaryDirectory() as cache:
        had = ["*/*", "*.index.json", *os.listdir(folder)]
        name, _, revision = hub.address_of(hub_id) or hub.Address(hub_id, "", None)
        wanted = {"allow_patterns": list(_TEXTS), "ignore_patterns": had}
        fetched = snapshot_download(name, revision=revision, cache_dir=cache, **wanted)
        shutil.copytree(fetched, folder, dirs_exist_ok=True)
