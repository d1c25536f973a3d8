"""Keeping a fork that dies from taking a lock of the others with it."""

import sys
import threading
from typing import Any


def stop_sharing() -> None:
    """For a new fork. tqdm shares one lock with all forks, and a killed one never releases it."""
    if tqdm := sys.modules.get("tqdm.std"):
        _set_lock(tqdm.tqdm, threading.RLock())


def _set_lock(bar: Any, lock: object) -> None:
    bar.set_lock(lock)
    for subclass in bar.__subclasses__():
        _set_lock(subclass, lock)
