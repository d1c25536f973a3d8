"""The worker's current folder is a private one, so what a library writes there goes with the run."""

import os
import sys
import tempfile
from collections.abc import Iterator
from itertools import count

USERS = os.getcwd()
"""Where the command was started. The user's paths are relative to it, and their functions run there."""
_shared_names: Iterator[str] | None = None


def share(team: str) -> None:
    """From now on, `new` gives the same folders in every rank of this team."""
    global _shared_names
    _shared_names = (f"{team}-{number}" for number in count())


def new(parent: str) -> str:
    if _shared_names is None:
        return tempfile.mkdtemp(dir=parent)
    folder = os.path.join(parent, next(_shared_names))
    os.makedirs(folder, exist_ok=True)
    return folder


def leave_users() -> None:
    sys.path[:] = map(os.path.abspath, sys.path)
    os.chdir(tempfile.mkdtemp())


def relative(path: str) -> str:
    """A relative form of an absolute path, which holds in the user's folder and in any of ours."""
    depth = max(each.count(os.sep) for each in (USERS, os.getcwd(), os.path.realpath(path)))
    return os.path.join(*[os.pardir] * (depth + 1), path.lstrip(os.sep))
