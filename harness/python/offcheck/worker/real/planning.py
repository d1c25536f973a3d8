"""The maps that a library's planner would make for the open model."""

import copy
from typing import Any

import torch

from offcheck.adapter import Adapter
from offcheck.models import specimen
from offcheck.models.repertoire import placing_of
from offcheck.models.steps import arguments, root_of
from offcheck.networks.values import encode_target
from offcheck.ways import Way
from offcheck.wire import Json


class Planner:
    def __init__(self, adapter: Adapter, source: str, opened: specimen.Specimen) -> None:
        self._adapter, self._source, self._opened = adapter, source, opened
        self._models: dict[tuple[bool, torch.dtype], Any] = {}

    def plan(self, way: Way, layout: Json, full_size: bool) -> Json | None:
        """None if the way has no planner to ask, or that fails. Only placing makes that a finding."""
        placing = placing_of(layout)
        try:
            if (key := (full_size, placing["dtype"])) not in self._models:
                self._models[key] = None
                self._models[key] = self._model(*key)
            if way.plan is None or (model := self._models[key]) is None:
                return None
            answer = way.plan(**arguments(way.plan, placing | {"model": model, "adapter": self._adapter}))
        except Exception:
            return None
        size = sum(each.nbytes for each in (*root_of(model).parameters(), *root_of(model).buffers()))
        return {"map": {key: encode_target(to) for key, to in answer.items()}, "size": size}

    def _model(self, full_size: bool, dtype: torch.dtype) -> Any:
        model = specimen.skeleton_of(self._source, self._opened) if full_size else self._opened.model
        if model is self._opened.model:
            return model if dtype == self._opened.dtype else copy.deepcopy(model).to(dtype)
        return model and model.to(dtype)
