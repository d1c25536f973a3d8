"""Deciding which of a search's findings count for which bugs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from power.command import Json, Offcheck
from power.corpus import Bug, Release, Symptom

_KINDS = ("findings", "advisories")


class Matcher:
    """Follows one search, and remembers what its findings did on the good releases."""

    def __init__(self, offcheck: Offcheck, symptoms: Mapping[Bug, Symptom], folder: Path) -> None:
        self._offcheck, self._symptoms, self._folder = offcheck, symptoms, folder
        self._held: dict[tuple[Release, Path], list[str]] = {}

    def match(self, report: Json, *, final: bool) -> dict[Bug, Json]:
        """The finding that counts for each bug that was found."""
        listed = (
            each | {"is_advice": kind == "advisories"} for kind in _KINDS for each in _forms(report[kind])
        )
        # The advisories of real models are told apart by their site, and are not reduced.
        reduced = (each for each in listed if each["reduced"] or (each["is_advice"] and each["site"]))
        findings = sorted(reduced, key=lambda finding: finding["found_after_seconds"])
        alike = {bug: list(filter(symptom.shows_in, findings)) for bug, symptom in self._symptoms.items()}
        # A replay takes cores from the search, so it waits until its result could end the search.
        if not final and len(_one_each(alike)) < len(alike):
            return {}
        self._try_on_good_releases(alike)
        return _one_each({bug: [each for each in alike[bug] if self._is_fixed(bug, each)] for bug in alike})

    def _try_on_good_releases(self, alike: Mapping[Bug, Sequence[Json]]) -> None:
        untried: dict[Release, set[Path]] = defaultdict(set)
        for bug, findings in alike.items():
            for file in (self._folder / finding["case"] for finding in findings):
                if bug.good and (bug.good, file) not in self._held:
                    untried[bug.good].add(file)
        for good, files in untried.items():
            with self._offcheck.start("replay", good.backend, *files, "--devices", good.devices) as run:
                replays = run.final_report()["replays"]
            held = {Path(each["file"]): each["held"] for each in replays if not each["skipped"]}
            self._held.update({(good, file): held.get(file, []) for file in files})

    def _is_fixed(self, bug: Bug, finding: Json) -> bool:
        return bug.good is None or bug.clause in self._held[bug.good, self._folder / finding["case"]]


def _forms(findings: Sequence[Json]) -> list[Json]:
    return [each for finding in findings for each in (finding, *finding.get("alike", ()))]


def _one_each(candidates: Mapping[Bug, Sequence[Json]]) -> dict[Bug, Json]:
    """A maximum matching of bugs to causes, so that no cause counts twice under two of its clauses."""
    owners: dict[str, tuple[Bug, Json]] = {}

    def assign(bug: Bug, visited: set[str]) -> bool:
        for finding in candidates[bug]:
            cause = finding["cause"]
            if cause not in visited:
                visited.add(cause)
                if cause not in owners or assign(owners[cause][0], visited):
                    owners[cause] = (bug, finding)
                    return True
        return False

    for bug in candidates:
        assign(bug, set())
    return dict(owners.values())
