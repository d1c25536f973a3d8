"""Reading an offloaded value. It is alone in its module, since all of that is recorded."""

from typing import Any

from offcheck.adapter import Adapter


def stored_value(adapter: Adapter, model: Any, name: str) -> Any:
    with adapter.inspecting(model):
        stored = adapter.stored(model, name)
        return stored.read() if stored else None
