"""Where in a model's own source a step goes wrong."""

import inspect
import linecache
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from offcheck.models.steps import tensors_in
from offcheck.wire import Json, printable
from offcheck.worker.blame import _module_of
from offcheck.worker.lines import function_of
from offcheck.worker.real.digests import digest

Frames = list[tuple[FrameType, int]]
"""The innermost first."""


def line_of(code: CodeType, module: str, number: int) -> Json:
    """A file of a package is named from the folder that holds the package, and any other by its name."""
    path = Path(code.co_filename)
    file = "/".join(path.parts[-(module.count(".") + 1 + (path.name == "__init__.py")) :])
    text = linecache.getline(code.co_filename, number).strip()
    return {"file": printable(file), "function": function_of(code), "line": number, "text": printable(text)}


def _running(frame: FrameType, paths: dict[int, str]) -> nn.Module | None:
    """The module whose own method this frame runs, unless it is one that every module inherits."""
    code = frame.f_code
    # Reading the locals of our own running frames would keep the error, and its tensors, alive.
    is_ours = _module_of(frame).startswith("offcheck.worker.")
    if is_ours or code.co_varnames[:1] != ("self",) or _module_of(frame) == "torch.nn.modules.module":
        return None
    module = frame.f_locals.get("self")
    return module if id(module) in paths else None


def _paths(root: nn.Module) -> dict[int, str]:
    return {id(module): path for path, module in root.named_modules()}


def _spot(frames: Frames, paths: dict[int, str], tensor: str | None) -> Json | None:
    """The innermost line of a module's method that is not torch's, and the innermost module that runs."""
    running = [
        (frame, line, module) for frame, line in frames if (module := _running(frame, paths)) is not None
    ]
    if not running:
        return None
    frame, line, _ = next((each for each in running if not _is_torch(each[0])), running[0])
    inner, _, module = running[0]
    return {
        "module": paths[id(module)],
        "class": type(module).__name__,
        "in_torch": _is_torch(inner),
        "tensor": tensor,
        "line": line_of(frame.f_code, _module_of(frame), line),
    }


def _is_torch(frame: FrameType) -> bool:
    return _module_of(frame).partition(".")[0] == "torch"


def raised_at(error: BaseException, root: nn.Module) -> Json | None:
    return _spot(list(traceback.walk_tb(error.__traceback__))[::-1], _paths(root), None)


class Watch(TorchDispatchMode):
    """Notes each module's output, and where the model's code first computes with a placeholder."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._root, self._paths = root, _paths(root)
        self._homes = {cls.__module__ for module in root.modules() for cls in type(module).__mro__}
        self.touch: Json | None = None
        self.calls: list[Json] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for path, module in self._root.named_modules():
                hooks.enter_context(module.register_forward_hook(self._recorder(path)))
            with self:
                yield

    def _recorder(self, path: str) -> Any:
        def record(module: nn.Module, _inputs: Any, output: Any) -> None:
            function = inspect.unwrap(type(module).forward)
            if code := getattr(function, "__code__", None):
                line = line_of(code, function.__module__, code.co_firstlineno)
                # For a layer of torch's, the line that calls it says more.
                if function.__module__.startswith("torch."):
                    caller = _spot(list(traceback.walk_stack(sys._getframe(1))), self._paths, None)
                    line = caller["line"] if caller else line
                spot = {"module": path, "class": type(module).__name__, "line": line}
                self.calls.append({"spot": spot, "digests": [digest(each) for _, each in tensors_in(output)]})

        return record

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.touch is None:
            placeholders = [it for it in tree_leaves((args, kwargs)) if isinstance(it, Tensor) and it.is_meta]
            goal = kwargs.get("device")
            if placeholders or str(goal) == "meta":
                self._note(
                    placeholders,
                    loads=func is torch.ops.aten._to_copy.default and str(goal or "meta") != "meta",
                )
        return func(*args, **kwargs)

    def _note(self, placeholders: Iterable[Tensor], loads: bool) -> None:
        frames = list(traceback.walk_stack(sys._getframe(2)))
        outer = next((frame for frame, _ in frames if not _is_torch(frame)), None)
        inner = next(
            frame for frame, _ in frames if frame is outer or _running(frame, self._paths) is not None
        )
        # Offloading itself makes placeholders all the time, but never reads one.
        if loads or _module_of(inner) in self._homes or _is_torch(inner) or _is_helper(inner):
            named = [*self._root.named_parameters(), *self._root.named_buffers()]
            wanted = {id(each) for tensor in placeholders for each in (tensor, tensor._base)}
            self.touch = _spot(
                frames, self._paths, next((name for name, it in named if id(it) in wanted), None)
            )


def _is_helper(frame: FrameType) -> bool:
    """Whether it runs code that models share, such as for masks or for generating."""
    name = _module_of(frame)
    return name.startswith(("transformers.", "diffusers.models.")) and "accelerate" not in name
