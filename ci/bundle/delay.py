"""`delay.py side|default SCRIPT`: runs a script on a GPU, with those streams held up before each operator.

The other stream then gets far ahead, which turns a missing wait into a wrong value.
"""

import runpy
import sys
from contextlib import suppress
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# About 20 ms, which is far longer than Python takes to queue a small model's whole forward.
CYCLES = 30_000_000


class Delay(TorchDispatchMode):
    def __init__(self, side: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._side = side

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (torch.cuda.current_stream() != torch.cuda.default_stream()) == self._side:
            torch.cuda._sleep(CYCLES)  # type: ignore[no-untyped-call]
        return function(*args, **(kwargs or {}))


if __name__ == "__main__":
    # The first call of a kernel loads it, which takes longer than the delay and may wait for every stream.
    # Other values, so that the right ones are not left behind in freed memory.
    with suppress(SystemExit), patch("torch.manual_seed", lambda seed: torch.random.manual_seed(seed + 1)):
        runpy.run_path(sys.argv[2], run_name="__main__")
    torch.cuda.synchronize()
    with Delay(side=sys.argv[1] == "side"):
        runpy.run_path(sys.argv[2], run_name="__main__")
