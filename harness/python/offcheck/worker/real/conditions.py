"""What the worker sets up around a real model's step: its fault, and the random numbers that it draws."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from offcheck.networks.trace import TRACE

_LAYERS = ("linear", "embedding", "layer_norm", "conv1d", "conv2d", "conv3d")


@contextmanager
def failing_layers() -> Iterator[None]:
    """Has `TRACE` count what torch's layers call, and so raise inside whatever hooks they have."""

    def counted(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            TRACE.call(0, "cpu", None)
            return function(*args, **kwargs)

        return call

    with ExitStack() as patches:
        for name in _LAYERS:
            function = getattr(torch.nn.functional, name)
            patches.enter_context(mock.patch.object(torch.nn.functional, name, counted(function)))
        yield


def seed() -> None:
    torch.manual_seed(1)
    random.seed(1)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(1)


@contextmanager
def seeded() -> Iterator[None]:
    """Both sides draw the same numbers in a step. Placing is left to chance, as it is in real use."""
    states: list[Any] = [(random.getstate(), random.setstate)]
    if numpy := sys.modules.get("numpy"):
        states.append((numpy.random.get_state(), numpy.random.set_state))
    seed()
    try:
        yield
    finally:
        for state, restore in states:
            restore(state)
