"""What a program does with its placed models in one step: their outputs, and what it saves."""

import gc
import hashlib
import traceback
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from offcheck.contract import Declined
from offcheck.models.steps import root_of, tensors_in
from offcheck.wire import Json
from offcheck.worker.programs import saved
from offcheck.worker.programs.placing import AS_WRITTEN, Placer
from offcheck.worker.real import digests
from offcheck.worker.real.handling import Handling, called_at
from offcheck.worker.real.outline import names_of
from offcheck.worker.real.watch import Watch, raised_at

_MOST_LISTED = 2000
"""Further outputs of a step are compared as one."""


class Witness:
    """To look `closely` is to note the values that were loaded, and the lines that go wrong."""

    def __init__(self, placer: Placer, out: Path, closely: bool) -> None:
        self._placer, self._out, self._closely = placer, out, closely
        self._models: list[weakref.ref[Any]] = []
        self._modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._as_loaded: weakref.WeakKeyDictionary[Any, list[Json]] = weakref.WeakKeyDictionary()
        self._ties: dict[str, str] = {}
        self._savers: set[type] = set()
        self._depth, self._watching, self._handling = 0, ExitStack(), Handling(self._roots)
        self.devices: set[str] = set()
        """The types of those on which any module has computed."""
        self.begin()
        register_module_forward_pre_hook(self._before)
        register_module_forward_hook(self._after, always_call=True)
        if closely:
            self._for_good = self._handling.watching()
            self._for_good.__enter__()

    def begin(self) -> None:
        self._output: list[Json] = []
        self._saved: list[Json] = []
        self._kept: list[Any] = []
        """The step's own models, which may be gone by its end otherwise."""
        self._calls = self._saves = 0
        if self._alive():
            gc.collect()
        self._inherits = bool(self._alive())
        self._touch: Json | None = None
        self._in_out = saved.in_folder(self._out, "{out}", self._ties)

    def add(self, model: Any) -> None:
        if all(known() is not model for known in self._models):
            self._models.append(weakref.ref(model))
            self._kept.append(model)
            self._modules.update(root_of(model).modules())
            self._watch_saves(type(model))
            with self._placer.adapter.inspecting(root_of(model)):
                self._ties |= _declared(model) | self._ties
            self._as_loaded[model] = self._slots(model) if self._closely else []

    def has_models(self) -> bool:
        """A fixture's model counts for as long as it lives, since a test may only read its weights."""
        return bool(self._calls or self._saves or self._kept or self._inherits)

    def uncompared(self) -> list[str]:
        """The files in `{out}` that neither hold tensors nor come with a saved model."""
        files = (
            it for it in sorted(self._out.rglob("*")) if it.is_file() and it.suffix not in saved.SUFFIXES
        )
        alone = (it for it in files if not self._placer.results & {*it.resolve().parents})
        return [str(Path("{out}", it.relative_to(self._out))) for it in alone]

    def end(self, error: BaseException | None) -> Json:
        in_out = [it for it in saved.in_folder(self._out, "{out}", self._ties) if it not in self._in_out]
        seen: Json = {"class": "", "output": self._output, "saved": [*in_out, *self._saved]}
        is_unseen = not (seen["output"] or seen["saved"])
        slots = self._of_each(self._slots) if self._closely or is_unseen else []
        if is_unseen:
            seen["held"] = [{key: it[key] for key in ("name", "dtype", "shape", "digest")} for it in slots]
        if self._closely:
            seen |= {"slots": slots, "as_loaded": self._of_each(self._as_loaded.__getitem__)}
            seen |= self._handling.seen() | {"touch": self._touch}
        if error:
            seen["called_at"] = called_at(error)
            if any(frame.f_code.co_name == "forward" for frame, _ in traceback.walk_tb(error.__traceback__)):
                seen["raised_at"] = next(
                    filter(None, (raised_at(error, it) for it in self._roots().values())), None
                )
        planned = (getattr(it, "hf_device_map", None) for it in self._kept)
        if "budgets" in (self._placer.layout or {}) and (first := next(filter(None, planned), None)):
            seen["map"] = {key: str(to) for key, to in first.items()}
        self._kept = []
        return seen

    def _alive(self) -> dict[str, Any]:
        """Each by the start of its tensors' names. The step's own come first."""
        others = [
            it
            for known in self._models
            if (it := known()) is not None and all(it is not own for own in self._kept)
        ]
        return {f"model {at + 1}: " if at else "": it for at, it in enumerate([*self._kept, *others])}

    def _roots(self) -> dict[str, nn.Module]:
        return {start: root_of(model) for start, model in self._alive().items()}

    def _of_each(self, slots: Callable[[Any], list[Json]]) -> list[Json]:
        return [
            it | {"name": start + it["name"]} for start, model in self._alive().items() for it in slots(model)
        ]

    def _slots(self, model: Any) -> list[Json]:
        store = None if self._placer.plain else digests.Store(self._placer.adapter, None)
        return digests.slots(model, store, values=True, inside=False)

    def _before(self, module: nn.Module, _: Any) -> None:
        if module in self._modules:
            self._depth += 1
            holding = (it for it in self._roots().values() if module in it.modules())
            if self._depth == 1 and self._closely and not self._touch and (root := next(holding, None)):
                watch = self._watching.enter_context(Watch(root))
                self._watching.callback(lambda: setattr(self, "_touch", watch.touch))

    def _after(self, module: nn.Module, _: Any, output: Any) -> None:
        if module not in self._modules:
            return
        self._depth -= 1
        self.devices |= {output.device.type} if isinstance(output, Tensor) else set()
        if self._depth > 0:
            return
        self._watching.close()
        self._calls += 1
        for name, tensor in tensors_in(output):
            described = digests.summary(f"{name or 'tensor'} of forward {self._calls}", tensor, tensor)
            if len(self._output) >= _MOST_LISTED:
                both = hashlib.sha256(repr((self._output.pop(), described)).encode()).hexdigest()
                described = {"name": "later forwards", "dtype": "", "shape": [], "digest": both}
            self._output.append(described)

    def _watch_saves(self, cls: Any) -> None:
        """Wherever a model is saved to, as that may be gone by the end of the step."""
        if cls in self._savers or not hasattr(cls, "save_pretrained"):
            return
        self._savers.add(cls)
        original = cls.save_pretrained

        @wraps(original)
        def save_pretrained(model: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
            if all(it is not model for it in self._alive().values()):
                return original(model, save_directory, *args, **kwargs)
            self._check_promised(model)
            result, folder = original(model, save_directory, *args, **kwargs), Path(save_directory).resolve()
            self._placer.results.add(folder)
            self._saves += 1
            if not folder.is_relative_to(self._out.resolve()):
                files = "*" if isinstance(model, nn.Module) else "*/*"
                self._saved += saved.in_folder(folder, f"save {self._saves}", self._ties, files)
            return result

        cls.save_pretrained = save_pretrained

    def _check_promised(self, model: Any) -> None:
        """A way that we have chosen may be one under which nobody saves."""
        placer = self._placer
        step = next((it for it in placer.way.steps if it.name == "save-pretrained"), None)
        with placer.adapter.inspecting(root_of(model)):
            is_empty = any(it.is_meta for it in root_of(model).parameters())
        is_promised = not step.unpromised if step else not is_empty or hasattr(model, "hf_device_map")
        if not (is_promised or placer.plain or placer.way is AS_WRITTEN):
            placer.declined = Declined(f"`save_pretrained` is not promised to work under `{placer.way.name}`")
            raise placer.declined


def _declared(model: Any) -> dict[str, str]:
    """The first name of each tensor's tie, also within each component of a pipeline."""
    parts = [model] if isinstance(model, nn.Module) else root_of(model).children()
    return {
        name: first for part in parts for name, first in names_of(part)["tensors"].items() if name != first
    }
