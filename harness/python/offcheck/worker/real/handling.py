"""What a user's own code does with a model's tensors, and in which of its lines."""

import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from offcheck.wire import Json
from offcheck.worker.blame import _module_of
from offcheck.worker.lines import function_of
from offcheck.worker.real.watch import line_of

_LIBRARIES = ("transformers", "diffusers", "accelerate", "peft", "compressed_tensors")
_NOT_THE_USERS = {
    *("offcheck", "torch", "safetensors", "huggingface_hub", "numpy", "pytest", "_pytest", "pluggy"),
    *_LIBRARIES,
    *sys.stdlib_module_names,
}
_IN_PLACE = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "pow", "and", "or", "matmul")}
_WRITERS = {*_IN_PLACE, "__setitem__", "__set__"}
_ASKING = {"__get__", "detach", "empty_like", "zeros_like", "ones_like"}
"""These are right with a placeholder too."""


class Handling(TorchFunctionMode):
    """Notes where that code first writes to each tensor of some models, and first uses a placeholder."""

    def __init__(self, roots: Callable[[], Mapping[str, nn.Module]]) -> None:
        """Each root has the start of its tensors' names."""
        super().__init__()
        self._roots = roots
        self._writes: dict[str, Json] = {}
        self._touch: Json | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            register_module_parameter_registration_hook(self._assigned),
            register_module_buffer_registration_hook(self._assigned),
            self,
        ):
            yield

    def seen(self) -> Json:
        return {"writes": [*self._writes.values()], "handled": self._touch}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (frame := self._users_caller()):
            return func(*args, **kwargs)
        name, leaves = getattr(func, "__name__", ""), tree_leaves((args, kwargs))
        tensors = [it for it in leaves if isinstance(it, Tensor)]
        is_flag = name == "requires_grad_" or (name == "__set__" and len(tensors) < 2)
        in_place = name in _WRITERS or (name.endswith("_") and not name.endswith("__"))
        written = kwargs.get("out", tensors[0] if tensors and in_place and not is_flag else None)
        if isinstance(written, Tensor):
            for path in [*self._names(written)] or [""]:
                key = path or f"{frame.f_code.co_filename}:{frame.f_lineno}"
                self._writes.setdefault(key, _spot(frame, frame.f_lineno, path or None))
        touch = None if self._touch or is_flag or name in _ASKING else self._touch_in(frame, leaves)
        try:
            result = func(*args, **kwargs)
        except Exception:
            self._touch = self._touch or touch
            raise
        if isinstance(result, Tensor):
            self._touch = self._touch or touch
        return result

    def _touch_in(self, frame: FrameType, leaves: list[Any]) -> Json | None:
        placeholders = (it for it in leaves if isinstance(it, Tensor) and it.is_meta)
        path = next((path for tensor in placeholders for path in self._names(tensor)), None)
        to_meta = any(isinstance(it, torch.device) and it.type == "meta" for it in leaves)
        return _spot(frame, frame.f_lineno, path) if path or to_meta else None

    def _assigned(self, module: nn.Module, name: str, _: Tensor | None) -> None:
        if frame := self._users_caller():
            for start, root in self._roots().items():
                for path in (path for path, each in root.named_modules() if each is module):
                    tensor = start + f"{path}.{name}".lstrip(".")
                    self._writes.setdefault(tensor, _spot(frame, frame.f_lineno, tensor))

    def _users_caller(self) -> FrameType | None:
        """Who has called torch, if that is the user's code, and not that of a model of theirs."""
        if not is_users(frame := caller()):
            return None
        own = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        is_a_models = isinstance(own, nn.Module) and any(own in it.modules() for it in self._roots().values())
        return None if is_a_models else frame

    def _names(self, tensor: Tensor) -> Iterator[str]:
        for start, root in self._roots().items():
            for path, module in root.named_modules(remove_duplicate=False):
                # Anything but a dict may load what it is asked for.
                for slots in (it for it in (module._parameters, module._buffers) if type(it) is dict):
                    found = (name for name, own in slots.items() if own is not None and _is_in(tensor, own))
                    yield from (start + f"{path}.{name}".lstrip(".") for name in found)


def caller() -> FrameType:
    """The innermost running code that is neither torch's nor ours."""
    frame = sys._getframe(1)
    while frame.f_back and _module_of(frame).startswith(("torch.", "offcheck.")):
        frame = frame.f_back
    return frame


def called_at(error: BaseException) -> Json | None:
    """The last line of that code before an error."""
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    return next((_spot(frame, line, None) for frame, line in frames if is_users(frame)), None)


def raised_in_library(error: BaseException) -> str | None:
    """The innermost function of a library that offloads, if it came after all of that code."""
    for frame, _ in list(traceback.walk_tb(error.__traceback__))[::-1]:
        if is_users(frame):
            break
        if _module_of(frame).partition(".")[0] in _LIBRARIES:
            return f"{_module_of(frame)}.{function_of(frame.f_code)}"
    return None


def _is_in(tensor: Tensor, own: Tensor) -> bool:
    """All that is mapped from one checkpoint may have one storage, so real tensors go by their addresses."""
    if tensor.device == own.device:
        with suppress(RuntimeError):
            if own.is_meta:
                return bool(tensor.untyped_storage()._cdata == own.untyped_storage()._cdata)
            return own.data_ptr() <= tensor.data_ptr() < own.data_ptr() + own.nbytes
    return False


def is_users(frame: FrameType) -> bool:
    return _module_of(frame).partition(".")[0] not in _NOT_THE_USERS


def _spot(frame: FrameType, line: int, tensor: str | None) -> Json:
    at = line_of(frame.f_code, _module_of(frame), line)
    return {"module": (tensor or "").rpartition(".")[0], "class": "", "tensor": tensor, "line": at}
