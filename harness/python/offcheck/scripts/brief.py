"""One finding, as the command describes it."""

from collections.abc import Iterator
from dataclasses import dataclass

from offcheck.scripts.syntax import join
from offcheck.wire import Json


class Unscriptable(Exception):
    """The case needs something that plain torch and the library cannot express."""


@dataclass(frozen=True)
class Step:
    model: int
    action: Json
    refused: bool
    """Whether the step is invalid, so that the library should raise."""
    fault: str | None
    own_map: bool
    """Whether it uses the map that the library made, in place of the one in `action`."""
    tree: Json
    """The model before the step."""
    plain: dict[str, str]
    """The modules that offload nothing, with their devices."""
    shards: list[dict[str, str]]
    """For a load: the names and dtypes in each file. Empty if the library saved the checkpoint."""

    @property
    def op(self) -> str:
        return str(self.action["op"])


@dataclass(frozen=True)
class Breach:
    """A broken clause, in the words of the report."""

    clause: str
    promise: str
    subject: str
    expected: str
    observed: str


@dataclass(frozen=True)
class Brief:
    tree: Json
    dtype: str
    device: str
    reuse: str
    steps: list[Step]
    """Up to and including the one that failed."""
    at_end: bool
    """Whether it failed only after the last step, when the models were dropped."""
    breaches: list[Breach]
    raised: Json | None
    """The type of the error, and the function that raised it."""

    @staticmethod
    def parse(fields: Json) -> "Brief":
        steps = [Step(**step) for step in fields["steps"]]
        return Brief(
            **{**fields, "steps": steps, "breaches": [Breach(**each) for each in fields["breaches"]]}
        )

    def has(self, op: str) -> bool:
        return any(step.op == op for step in self.steps)


def modules(tree: Json, path: str = "", index: int = 0) -> Iterator[tuple[str, Json]]:
    """Every path to every module, parents first."""
    yield path, tree["modules"][index]
    for child in tree["modules"][index]["children"]:
        if child["module"] is not None:
            yield from modules(tree, join(path, child["name"]), child["module"])


def distinct_modules(tree: Json) -> list[tuple[str, Json]]:
    """Each module under its first path, as `named_modules` gives them."""
    found: dict[int, tuple[str, Json]] = {}
    for path, module in modules(tree):
        found.setdefault(module["id"], (path, module))
    return list(found.values())


def tensors(tree: Json) -> dict[str, Json]:
    """The slot of every name of every tensor."""
    slots = ((join(path, slot["name"]), slot) for path, module in modules(tree) for slot in module["slots"])
    return {name: slot for name, slot in slots if slot["tensor"] is not None}
