"""Putting each model of a program where the layout says."""

import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from offcheck.adapter import Adapter
from offcheck.contract import Declined
from offcheck.models import cures
from offcheck.models.repertoire import placing_of, takes
from offcheck.models.steps import on_device, root_of
from offcheck.ways import Way
from offcheck.wire import Json
from offcheck.worker import choices
from offcheck.worker.machine import Machine
from offcheck.worker.programs.fitting import fitted
from offcheck.worker.programs.interception import Call
from offcheck.worker.programs.moves import is_kept_in_place, keep_in_place
from offcheck.worker.real.digests import Store
from offcheck.worker.real.handling import caller
from offcheck.worker.real.outline import units_of

AS_WRITTEN = Way("own", lambda: None)
"""The program's own placement, which may be the very thing that a bug report is about."""


@dataclass
class Placer:
    adapter: Adapter
    machine: Machine
    ways: dict[str, Way]
    layout: Json | None
    """None for the first run, in which a model goes to `device` if the program places it at all."""
    made_for: list[Json]
    plain: bool
    options: Json
    cure: Json | None
    device: str
    on_placed: Callable[[Any, bool], None] = field(init=False)
    """Gets each model, and whether a way can load it again."""
    results: set[Path] = field(default_factory=set)
    """The folders that placed models were saved to. Loading one of those is the program's check of itself."""
    has_offloaded: bool = False
    declined: Declined | None = None

    @property
    def way(self) -> Way:
        return self.ways.get(self.layout["way"], AS_WRITTEN) if self.layout else AS_WRITTEN

    def handle(self, call: Call) -> Any:
        paths = (it for it in (*call.args, *call.kwargs.values()) if isinstance(it, (str, Path)))
        if any(Path(it).resolve() in self.results for it in paths):
            return call.as_written()
        try:
            with _drawing_nothing(), self.machine.outside_edits():
                return self._load(call) if call.placement is not None else self._offload(call)
        except Declined as declined:
            self.declined = declined
            raise

    def _load(self, call: Call) -> Any:
        is_own = self.way is AS_WRITTEN and not self.plain
        model, rest = _split(call.as_written() if is_own else call.with_placement())
        if not _is_model(model):
            return _joined(model, rest)
        if is_own:
            self.has_offloaded |= call.places() and self._is_offloaded(model)
        elif self.layout or call.places():
            model = self._placed(model, call)
        self.on_placed(model, _can_reload(call))
        return _joined(model, rest)

    def _offload(self, call: Call) -> Any:
        model = call.first_argument()
        is_new = _is_model(model) and not is_kept_in_place(model)
        if not _is_model(model) or caller().f_locals.get("self") is model:
            return call.as_written()  # A pipeline offloads itself again after each call.
        if self.way is AS_WRITTEN and not self.plain:
            result = call.as_written()
            self.has_offloaded |= self._is_offloaded(model)
        else:
            result = self._placed(model, call) if is_new else model
        if is_new:
            self.on_placed(model, False)
        return result

    def _placed(self, model: Any, call: Call) -> Any:
        way = self.way
        if (
            self.layout
            and not self.plain
            and way.applies(model)
            and (takes(way, "model") or _can_reload(call))
        ):
            model = self._in_layout(model, call, self.layout)
            self.has_offloaded |= self._is_offloaded(model) or self.cure is not None
        else:
            model = on_device(model, self.device)
        keep_in_place(model)
        return model

    def _in_layout(self, model: Any, call: Call, layout: Json) -> Any:
        def from_pretrained(_: str, **given: Any) -> Any:
            ours = {name: value for name, value in given.items() if name not in ("dtype", "torch_dtype")}
            return _split(call.with_placement(**ours))[0]

        offered = fitted(placing_of(layout), self.made_for, units_of(model))
        offered |= {"adapter": self.adapter, "folder": tempfile.mkdtemp(), "blocks": [], "model": model}
        # The program's own call, with whatever else it has asked for.
        offered |= {"cls": SimpleNamespace(from_pretrained=from_pretrained), "checkpoint": ""}
        with choices.choosing(self.adapter, self.options):
            placed = cures.placed(self.way, offered, model, self.cure)
        planned = getattr(placed, "hf_device_map", None) if "budgets" in offered else None
        if planned and self.device != "cpu" and not {0, "0", self.device} & {*planned.values()}:
            raise Declined("the planner put nothing on the first accelerator")
        return placed

    def _is_offloaded(self, model: Any) -> bool:
        root, store = root_of(model), Store(self.adapter, None)
        with self.adapter.inspecting(root):
            return any(
                str(tensor.device) != self.device or store.look_up(root, name, False)[0]
                for name, tensor in root.named_parameters()
            )


def _can_reload(call: Call) -> bool:
    return call.function.__name__ == "from_pretrained"


def _is_model(value: Any) -> bool:
    return isinstance(value, nn.Module) or hasattr(value, "components")


def _split(result: Any) -> tuple[Any, tuple[Any, ...] | None]:
    """A loader may give more than the model."""
    return (result[0], result[1:]) if type(result) is tuple and result else (result, None)


def _joined(model: Any, rest: tuple[Any, ...] | None) -> Any:
    return model if rest is None else (model, *rest)


@contextmanager
def _drawing_nothing() -> Iterator[None]:
    """The program must draw the same numbers afterwards, however often its model was loaded."""
    state = random.getstate()
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        yield
    random.setstate(state)
