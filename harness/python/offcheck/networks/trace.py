"""The trace of the action in progress, and its forward fault."""

from collections.abc import Callable

from torch import Tensor, nn

from offcheck.wire import Json


class InjectedFault(RuntimeError):
    """What a module's forward raises when a case asks it to."""


class Trace:
    """Holds names and numbers only, so it keeps no tensor alive."""

    def __init__(self) -> None:
        self.watcher: Callable[[nn.Module, str, Tensor], None] | None = None
        """Is told of each tensor that a module is about to use."""
        self.start(None)

    def start(self, failing_call: int | None) -> None:
        self.calls: list[Json] = []
        self.functions: list[Json] = []
        self.hooks: list[int] = []
        self.fired = False
        self.reentered = False
        """Whether a layer has just called itself."""
        self._failing_call = failing_call

    def call(self, module: int, device: str, container: str | None) -> None:
        self.calls.append({"module": module, "device": device, "container": container})
        if len(self.calls) - 1 == self._failing_call:
            self.fired = True
            raise InjectedFault("this forward fails on purpose")

    def use(self, module: nn.Module, name: str, tensor: Tensor) -> None:
        if self.watcher:
            self.watcher(module, name, tensor)

    def to_wire(self) -> Json:
        return {"calls": self.calls, "functions": self.functions, "hooks": self.hooks}


# One for the process: a trace that modules referred to would be copied along with them.
TRACE = Trace()
