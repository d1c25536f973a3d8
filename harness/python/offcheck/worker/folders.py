"""The worker's current folder is a private one, so what a library writes there goes with the run."""

import os
import sys
import tempfile

USERS = os.getcwd()
"""Where the command was started. The user's paths are relative to it, and their functions run there."""


def leave_users() -> None:
    sys.path[:] = map(os.path.abspath, sys.path)
    os.chdir(tempfile.mkdtemp())


def relative(path: str) -> str:
    """A relative form of an absolute path, which holds in the user's folder and in any of ours."""
    depth = max(each.count(os.sep) for each in (USERS, os.getcwd(), os.path.realpath(path)))
    return os.path.join(*[os.pardir] * (depth + 1), path.lstrip(os.sep))
