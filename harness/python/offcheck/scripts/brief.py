"""One finding, as the command describes it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from offcheck.networks.modules import MISPLACED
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
    late: int | None
    """The rank that lags."""
    options: Json
    own_map: bool
    """Whether it uses the map that the library made, in place of the one in `action`."""
    tree: Json
    """The model before the step."""
    writes: bool
    """Whether it changes the value of a tensor."""
    shards: list[dict[str, str]]
    """For a load: the names and dtypes in each file. Empty if the library saved the checkpoint."""

    @property
    def op(self) -> str:
        return str(self.action["op"])


@dataclass(frozen=True)
class Breach:
    """A broken clause, with its evidence: see docs/schemas/evidence.json."""

    clause: str
    promise: str
    subject: Json
    expected: Any
    observed: Any

    @staticmethod
    def parse(fields: Json) -> "Breach":
        return Breach(fields["clause"], fields["promise"], **fields["evidence"])

    @property
    def is_an_error(self) -> bool:
        return bool(self.expected == {"error": None})

    @property
    def has_misplaced_weight(self) -> bool:
        """offcheck's own layers raise for that. torch's may compute with such a weight, and give nonsense."""
        return self.is_an_error and MISPLACED in self.observed["error"]["message"]

    @property
    def is_unrefused(self) -> bool:
        return bool(self.observed == {"error": None})

    @property
    def is_fatal(self) -> bool:
        return self.clause in ("accepts-valid.no-crash", "accepts-valid.no-hang")

    @property
    def is_about_memory(self) -> bool:
        """In a way that a script can measure. It cannot count the host's bytes, or inject a fault."""
        return self.clause.startswith("bounded-memory") and self.subject.get("device") != "cpu"

    @property
    def is_a_race(self) -> bool:
        return self.clause.startswith("no-race")

    @property
    def is_about_slots(self) -> bool:
        return self.clause == "same-state.metadata"


@dataclass(frozen=True)
class Brief:
    tree: Json
    dtype: str
    device: str
    reuse: str
    ranks: Json | None
    """If it has several processes: their `count`, `placeholders`, `sliced`, and the rank it is `shown_by`."""
    steps: list[Step]
    """Up to and including the one that failed."""
    offloaded: list[list[str]]
    """For each model, the tensors that should be offloaded after those."""
    at_end: bool
    """Whether it failed only after the last step, when the models were dropped."""
    breaches: list[Breach]
    raised: Json | None
    """The type of the error, and the function that raised it."""
    title: str

    @staticmethod
    def parse(fields: Json) -> "Brief":
        steps = [Step(**step) for step in fields["steps"]]
        breaches = [Breach.parse(each) for each in fields["breaches"]]
        return Brief(**{**fields, "steps": steps, "breaches": breaches})

    @property
    def shows_early(self) -> bool:
        """Whether it shows on a rank that has yet to come to the last step."""
        return bool(self.ranks and self.ranks["shown_by"] and self.ranks["shown_by"]["early"])

    @property
    def races(self) -> bool:
        return self.breaches[0].is_a_race


def modules(tree: Json, top: Json | None = None, path: str = "") -> Iterator[tuple[str, Json]]:
    """Every path from `top`, or else the root, to every module, parents first."""
    top = top or tree["modules"][0]
    yield path, top
    for child in top["children"]:
        if child["module"] is not None:
            yield from modules(tree, tree["modules"][child["module"]], join(path, child["name"]))


def tensors(tree: Json) -> dict[str, Json]:
    """The slot of every name of every tensor."""
    slots = ((join(path, slot["name"]), slot) for path, module in modules(tree) for slot in module["slots"])
    return {name: slot for name, slot in slots if slot["tensor"] is not None}
