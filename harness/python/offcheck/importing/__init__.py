"""The Python half of `offcheck import`: from a real model to a case with the same tree."""

import json
import sys
from pathlib import Path


class BadInput(Exception):
    """The source or the map is wrong."""


class Missing(Exception):
    """This Python lacks a package that importing needs."""


def read_text(file: Path) -> str:
    """A file of the user's, in any encoding that JSON allows, with or without a byte order mark."""
    try:
        data = file.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise BadInput(f"{file} cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise BadInput(f"{file} is not text in UTF-8, so save it as that: {error}") from error


def note(message: str) -> None:
    """Tells the user where the case differs from the model."""
    print(f"note: {message}", file=sys.stderr)
