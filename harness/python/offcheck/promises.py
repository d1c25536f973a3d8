"""What a library says of its own calls that no clause describes, such as an attribute that it sets.

A built-in adapter checks these after the call. A check that loads or moves a tensor is behind an option,
and marks the clauses about memory that it would disturb as unpromised.
"""

from collections.abc import Callable

from offcheck.contract import UNPROMISED

WAITING: list[tuple[str, str]] = []
"""The usual things that a case has found broken, and not yet reported."""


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

    It waits for the next step, so that it cannot hide a claimed clause which this step breaks too.
    """
    if not holds:
        WAITING.append((function, habit))


def raise_waiting() -> None:
    if WAITING:
        first, *_ = WAITING
        WAITING.clear()
        _raise_as_advisory(*first)


def _raise_as_advisory(function: str, habit: str) -> None:
    UNPROMISED.append((f"it is not documented that `{function}` should {habit}", ()))
    raise BrokenPromise(function, habit)


def refuses(call: Callable[[], object], error: type[Exception], function: str, what: str) -> None:
    """For a misuse that the library answers with an error of its own, before it changes anything."""
    try:
        call()
    except Exception as raised:
        refused = isinstance(raised, error)
    else:
        refused = False
    # At once, since a wrong call that went through may have changed the model.
    if not refused:
        _raise_as_advisory(function, f"raise {error.__name__} for {what}")
