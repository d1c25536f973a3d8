"""Seeing a rank call torch.distributed, and holding it back there."""

import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

# The methods of a process group. Releases of torch have different ones of these.
_COLLECTIVES = (
    *("barrier", "monitored_barrier", "broadcast", "scatter", "gather", "gather_single"),
    *("reduce", "allreduce", "allreduce_coalesced", "alltoall", "alltoall_base", "all_to_all_single"),
    *("allgather", "allgather_coalesced", "_allgather_base", "all_gather_single"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
)
_PAIRWISE = ("send", "recv", "recv_anysource")
# A thread of gloo's lets go of a call's tensors just after it has said that the call is done.
_LONGEST_RELEASE = 1.0
_SOON = timedelta(milliseconds=20)


class Call(NamedTuple):
    name: str
    of_all: bool
    """Whether every rank must make it, in the same order."""
    blocks: bool


class Follower(Protocol):
    def entering(self, call: Call) -> None: ...

    def waiting(self) -> None:
        """The last call may wait for long."""

    def left(self) -> None:
        """The last call was a blocking one of all ranks, and is done."""


def follow(follower: Follower) -> None:

    def followed(name: str, method: Any) -> Any:
        def call(group: Any, *args: Any, **kwargs: Any) -> Any:
            of_all = name in _COLLECTIVES and group is dist.group.WORLD
            blocks = not all(getattr(each, "asyncOp", True) for each in (*args, *kwargs.values()))
            follower.entering(Call(name, of_all, blocks))
            if not (of_all and blocks):
                follower.waiting()
                return method(group, *args, **kwargs)
            _finish(partial(method, group, *args, **kwargs), args, follower)
            follower.left()
            return None

        return call

    def new_group(*args: Any, **kwargs: Any) -> Any:
        follower.entering(Call("new_group", of_all=False, blocks=True))
        follower.waiting()
        return make_group(*args, **kwargs)

    make_group = c10d._new_group_with_tag
    c10d._new_group_with_tag = new_group
    for name in (*_COLLECTIVES, *_PAIRWISE):
        if method := getattr(dist.ProcessGroup, name, None):
            setattr(dist.ProcessGroup, name, followed(name, method))


@torch.no_grad()
def _finish(start: Callable[[], Any], arguments: tuple[object, ...], follower: Follower) -> None:
    """gloo stands in for NCCL, which writes to a parameter without autograd, and then keeps no tensor."""
    held = [(each, each._use_count()) for each in _tensors_in(arguments)]
    if work := start():
        with suppress(RuntimeError):
            work.wait(_SOON)
        if not work.is_completed():
            follower.waiting()
        work.wait()
    del work
    end = time.monotonic() + _LONGEST_RELEASE
    while any(each._use_count() > count for each, count in held) and time.monotonic() < end:
        time.sleep(1e-5)


def _tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in _tensors_in(each)]
    return [value] if isinstance(value, torch.Tensor) else []
