"""Ending a fork, and saying how one has ended."""

import os
import signal
import traceback
from collections.abc import Callable
from typing import NoReturn


def exit_after(work: Callable[[], int], hung_up: int) -> NoReturn:
    """Ends this process with the status that `work` returns, or with `hung_up` if nobody listens."""
    status = 1
    try:
        status = work()
    except (EOFError, ConnectionError):
        status = hung_up
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def describe(status: int) -> str:
    if status >= 0:
        return f"exit status: {status}"
    names = {known.value: f" ({known.name})" for known in signal.Signals}
    return f"signal: {-status}{names.get(-status, '')}"
