"""The accelerate adapter, which also logs the CPU seconds that the baseline would count as accelerate's."""

import os
import time
from collections.abc import Callable
from typing import Any

from offcheck.adapters.accelerate import Accelerate
from offcheck.worker import actions

_LOG = os.open(os.environ["OFFCHECK_BENCH_LOG"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def _timed(function: Callable[..., Any]) -> Any:
    def timed(*arguments: object) -> Any:
        started = time.process_time()
        try:
            return function(*arguments)
        finally:
            os.write(_LOG, f"{time.process_time() - started}\n".encode())

    return timed


class Timed(Accelerate):
    dispatch = _timed(Accelerate.dispatch)


vars(actions)["call"] = _timed(vars(actions)["call"])
