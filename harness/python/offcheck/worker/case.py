"""What is alive during one case."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from torch import Tensor, nn

from offcheck.wire import Broken

Transaction = tuple[object, Tensor]
"""What the adapter's `checkout` returned: whatever stands for it, and the value."""


@dataclass
class Model:
    root: nn.Module
    transactions: dict[int, Transaction] = field(default_factory=dict)
    scopes: list[ExitStack] = field(default_factory=list)

    def transaction(self, number: int) -> Transaction:
        if number not in self.transactions:
            raise Broken(f"transaction {number} was never checked out on this model")
        return self.transactions[number]


class Case:
    def __init__(self) -> None:
        self.models: dict[int, Model] = {}

    def model(self, number: int) -> Model:
        if number not in self.models:
            raise Broken(f"model {number} was never built")
        return self.models[number]

    def drop(self, number: int) -> None:
        """Forgets a model, if there is one. Its scopes are closed, as they may hold process-wide flags."""
        model = self.models.pop(number, None)
        while model and model.scopes:
            # No step is being judged, and the case may already have broken the library.
            with suppress(Exception):
                model.scopes.pop().close()

    def drop_all(self) -> None:
        for number in sorted(self.models, reverse=True):
            self.drop(number)
