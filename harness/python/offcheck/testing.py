"""offcheck as a pytest test. Importing this imports neither torch nor pytest.

from offcheck.testing import check

def test_offloading():
    check("tests/adapter.py", cases=500, seed=1)
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

__all__ = ["OffcheckError", "check"]

_CLEAN, _VIOLATED = 0, 1


class OffcheckError(RuntimeError):
    """There is no verdict: the usage, the adapter or the machine is at fault."""


def check(backend: str | os.PathLike[str], **options: object) -> dict[str, Any]:
    """Runs `offcheck run BACKEND` with this interpreter, and returns the contents of `report.json`.

    Options are those of the command: `cases=500` is `--cases 500`, and `no_known=True` is `--no-known`.
    One that is `None` or `False` is left out. Without `out`, the files go to a temporary folder, which
    is kept unless the run is clean.

    Raises `AssertionError` with the text of the findings if anything new is violated, and
    `OffcheckError` if there is no verdict.
    """
    __tracebackhide__ = True
    command, given = _command(), options.get("out")
    out = Path(str(given) if given else tempfile.mkdtemp(prefix="offcheck-"))
    arguments = _arguments({"python": sys.executable, **options, "out": out})
    ended = subprocess.run(
        [command, "run", *arguments, "--", backend], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    said = (ended.stdout + ended.stderr).strip()
    if ended.returncode == _VIOLATED:
        raise AssertionError(f"offcheck found violations in {os.fspath(backend)}:\n\n{said}")
    if ended.returncode != _CLEAN:
        raise OffcheckError(f"offcheck gave no verdict (exit status {ended.returncode}):\n\n{said}")
    report: dict[str, Any] = json.loads((out / "report.json").read_text())
    if not given:
        shutil.rmtree(out)
    return report


def _arguments(options: dict[str, object]) -> list[str]:
    flags = {f"--{name.replace('_', '-')}": value for name, value in options.items()}
    kept = {flag: value for flag, value in flags.items() if value is not None and value is not False}
    return [flag if value is True else f"{flag}={value}" for flag, value in kept.items()]


def _command() -> str:
    """The one that was installed with this package, though its environment may not be activated."""
    folders = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]
    if found := shutil.which(os.environ.get("OFFCHECK_COMMAND") or "offcheck", path=os.pathsep.join(folders)):
        return found
    raise OffcheckError("the offcheck command is not installed: install offcheck, or set OFFCHECK_COMMAND")
