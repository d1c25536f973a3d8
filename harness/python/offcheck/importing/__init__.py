"""The Python half of `offcheck import`: from a real model to a case with the same tree."""

import sys


class BadInput(Exception):
    """The source or the map is wrong."""


class Missing(Exception):
    """This Python lacks a package that importing needs."""


def note(message: str) -> None:
    """Tells the user where the case differs from the model."""
    print(f"note: {message}", file=sys.stderr)
