"""Tells the order tracker of the host's reads that pass through no operator."""

import ctypes
import functools
import importlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any

import torch

# Private, so its stubs are incomplete and change between releases.
_C: Any = torch._C

_patches = ExitStack()


def watch(library: ctypes.CDLL | None) -> None:
    """Report to `library` from now on. With None, put torch's own functions back."""
    _patches.close()
    if library is None:
        return

    def read(name: bytes, values: Iterable[object], lends: bool = False) -> None:
        for value in values:
            if isinstance(value, torch.Tensor):
                with _C.DisableTorchFunction():
                    library.offcheck_simcuda_host_reads_tensor(name, value._cdata, lends)
            elif isinstance(value, torch.UntypedStorage) and value.device.type == "cpu":
                library.offcheck_simcuda_host_reads_storage(name, value.data_ptr(), value.nbytes())

    _before(torch.Tensor, "numpy", lambda values: read(b"numpy", values, lends=True))
    _before(torch.Tensor, "tolist", lambda values: read(b"tolist", values))
    _before(_C.PyTorchFileWriter, "write_record", lambda values: read(b"torch.save", values))
    # The older format, which pickle uses too.
    _before(torch.UntypedStorage, "_write_file", lambda values: read(b"torch.save", values))

    def save(values: list[Any]) -> None:
        for tensors in values:
            if isinstance(tensors, dict):
                read(b"safetensors.save", tensors.values())

    with suppress(ImportError):
        safetensors = importlib.import_module("safetensors.torch")
        # It reads through `data_ptr()`. Its helpers also catch those who have imported `save_file` by name.
        helpers = [name for name in ("_flatten", "_flatten_as_ptr") if hasattr(safetensors, name)]
        for name in helpers or ("save", "save_file"):
            _before(safetensors, name, save)


def _before(owner: object, name: str, note: Callable[[list[Any]], None]) -> None:
    """Give the arguments of each call of `owner.name` to `note` first."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def noted(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            note([*args, *kwargs.values()])
        return original(*args, **kwargs)

    if name in vars(owner):
        _patches.callback(setattr, owner, name, vars(owner)[name])
    else:
        _patches.callback(delattr, owner, name)
    setattr(owner, name, noted)
