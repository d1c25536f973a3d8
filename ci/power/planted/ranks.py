"""Running a test that is meant for `torchrun`, whose processes would have no simulated devices."""

import inspect
import os
import re
import time
from collections.abc import Callable, Collection
from datetime import timedelta
from multiprocessing import get_context
from multiprocessing.connection import Connection, wait
from tempfile import TemporaryDirectory
from typing import Any

_SECONDS = 20


def world_size(test: Callable[..., object]) -> int | None:
    """None for a test of one process."""
    found = re.search(r"^@torchrun\(world_size=(\d+)", inspect.getsource(test), re.MULTILINE)
    return int(found[1]) if found else None


def run(test: Callable[[], object], count: int, lines: set[tuple[str, int]]) -> bool:
    """Whether it passes in so many forks, over gloo. Adds the `lines` that they have noted."""
    forks = get_context("fork")
    with TemporaryDirectory() as meeting:
        pipes = [forks.Pipe(duplex=False) for _ in range(count)]
        ranks = [
            forks.Process(target=_be_rank, args=(test, number, count, meeting, lines, theirs))
            for number, (_, theirs) in enumerate(pipes)
        ]
        for rank, (_, theirs) in zip(ranks, pipes, strict=True):
            rank.start()
            theirs.close()
        try:
            return _all_report([ours for ours, _ in pipes], lines)
        finally:
            for rank in ranks:
                rank.kill()
                rank.join()


def _all_report(pipes: list[Connection], lines: set[tuple[str, int]]) -> bool:
    end = time.monotonic() + _SECONDS
    for pipe in pipes:
        try:
            if not wait([pipe], end - time.monotonic()) or (ran := pipe.recv()) is None:
                return False
        except EOFError:
            return False
        lines.update(ran)
    return True


def _be_rank(
    test: Callable[[], object],
    number: int,
    count: int,
    meeting: str,
    lines: Collection[object],
    pipe: Connection,
) -> None:
    import torch.distributed as dist

    def over_gloo(*_: Any, **__: Any) -> None:
        init("gloo", f"file://{meeting}/store", timedelta(seconds=_SECONDS), count, number)

    init, dist.init_process_group = dist.init_process_group, over_gloo
    os.environ.update(RANK=str(number), LOCAL_RANK=str(number), WORLD_SIZE=str(count))
    os.environ.update(TORCHELASTIC_RUN_ID="forked", GLOO_SOCKET_IFNAME="lo")
    try:
        test()
    except BaseException:
        pipe.send(None)
        raise
    pipe.send(list(lines))
