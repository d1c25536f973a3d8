"""The time from a clean clone to the end of its first search, beside that of an earlier commit."""

import os
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from power.command import ROOT, BenchError

from speed.measure import Meter, output_of, row

_EARLIER = "3193c86"
_SEARCH = ("run", "accelerate", "--cases=100", "--seed=1")


def bench(_: Meter) -> None:
    row(f"seconds to a first verdict: HEAD / {_EARLIER}", _seconds("HEAD"), _seconds(_EARLIER), "s")


def _seconds(commit: str) -> float:
    """With nothing cached, but for the sources of crates."""
    with TemporaryDirectory(prefix="offcheck-clone-") as scratch:
        clone = Path(scratch, "clone")
        output_of("git", "clone", "--quiet", "--no-checkout", ROOT, clone)
        output_of("git", "-C", clone, "checkout", "--quiet", "--detach", commit)
        ours = ("OFFCHECK_", "CARGO_TARGET_DIR", "PYTHONPATH")
        env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        env |= {"OFFCHECK_CACHE": f"{scratch}/cache", "PIP_NO_CACHE_DIR": "1"}
        started = time.monotonic()
        done = subprocess.run(["ci/offcheck", *_SEARCH], cwd=clone, env=env, capture_output=True, text=True)
        if done.returncode not in (0, 1):
            raise BenchError(f"{commit} gives no verdict:\n{done.stderr[-2000:]}")
        return time.monotonic() - started
