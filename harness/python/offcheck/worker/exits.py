"""How a process has ended, in words."""

import signal


def describe(status: int) -> str:
    if status >= 0:
        return f"exit status: {status}"
    names = {known.value: f" ({known.name})" for known in signal.Signals}
    return f"signal: {-status}{names.get(-status, '')}"
