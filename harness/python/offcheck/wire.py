"""JSON lines on the process's original standard input and output."""

import json
import os
import sys
from typing import Any, TypeAlias

PROTOCOL = 1
BRIEF = "OFFCHECK_BRIEF"
"""With this variable set, a `look` that sees just what the last one did is answered by `unchanged`."""

Json: TypeAlias = dict[str, Any]

# Some libraries put a whole model into an error's message.
MESSAGE_LIMIT = 4000


class Broken(Exception):
    """The adapter, the request or the machine is at fault. This is never a finding."""


def printable(text: str) -> str:
    """Shortens a message, and replaces the lone surrogates that strict JSON readers refuse."""
    return text[:MESSAGE_LIMIT].encode(errors="replace").decode()


class Wire:
    """Takes the two streams for itself, so that nothing imported later can read or write them."""

    def __init__(self) -> None:
        self._input = os.fdopen(os.dup(0), "rb")
        self._output = os.fdopen(os.dup(1), "wb")
        nothing = os.open(os.devnull, os.O_RDONLY)
        os.dup2(nothing, 0)
        os.close(nothing)
        os.dup2(2, 1)
        # Unlike stdout, stderr is not block-buffered, so a fork that dies has said all that it printed.
        sys.stdout = sys.stderr

    def close(self) -> None:
        self._input.close()
        self._output.close()

    def receive(self) -> tuple[str, Json] | None:
        """Returns the next request's name and fields, or `None` once the input has ended."""
        line = self._input.readline()
        if not line:
            return None
        try:
            ((name, fields),) = json.loads(line).items()
            return name, dict(fields)
        except (ValueError, AttributeError, TypeError):
            raise Broken(f"this line is not a request: {line[:200]!r}") from None

    def send(self, reply: Json) -> None:
        self._output.write(json.dumps(reply, separators=(",", ":"), check_circular=False).encode() + b"\n")
        self._output.flush()
