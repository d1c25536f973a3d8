"""What a library says of its own calls that no clause describes, such as an attribute that it sets.

An adapter checks these after the call. A check that loads or moves a tensor is behind an option,
and marks the clauses about memory that it would disturb as unpromised.
"""

from collections.abc import Callable

from offcheck.contract import UNPROMISED

UNUSUAL: list[tuple[str, "BrokenPromise"]] = []
"""The usual things that this step has found broken, each after the reason why it is no finding."""


class BrokenPromise(RuntimeError):
    """Counts as an error of the library's function, and so breaks `accepts-valid.no-error`."""

    def __init__(self, function: str, promise: str) -> None:
        super().__init__(f"`{function}` should {promise}")
        self.function = function


def promised(holds: object, function: str, promise: str) -> None:
    """For what the library documents."""
    if not holds:
        raise BrokenPromise(function, promise)


def usual(holds: object, function: str, habit: str) -> None:
    """For what it only does. That is an advisory, which fails a run only if the baseline keeps it.

    The case goes on, so that it cannot hide a claimed clause which this step or a later one breaks.
    """
    if not holds:
        UNUSUAL.append(_undocumented(function, habit))


def refuses(call: Callable[[], object], function: str, what: str) -> None:
    """For a misuse that the library answers with an error, before it changes anything."""
    try:
        call()
    except Exception:
        return
    # This ends the case, since a wrong call that went through may have changed the model.
    reason, error = _undocumented(function, f"refuse {what}")
    UNPROMISED.append((reason, ()))
    raise error


def _undocumented(function: str, habit: str) -> tuple[str, BrokenPromise]:
    return f"it is not documented that `{function}` should {habit}", BrokenPromise(function, habit)
