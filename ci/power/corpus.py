"""The bugs of the corpora, and the symptom by which a search's finding is recognised as one."""

import subprocess
import tomllib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from power.command import ROOT, BenchError, Json, Offcheck

_SAME_CAUSE = tomllib.loads(Path(__file__).with_name("same_cause.toml").read_text())["groups"]


@dataclass(frozen=True, order=True)
class Release:
    library: str
    version: str
    devices: str

    @property
    def backend(self) -> str:
        return f"{self.library}=={self.version}"


@dataclass(frozen=True)
class Bug:
    file: Path
    title: str
    clause: str
    bad: Release
    good: Release | None
    model: str | None
    """The `--model` that a search for it is given."""

    @property
    def name(self) -> str:
        return self.file.stem

    @property
    def cause(self) -> str:
        return next((str(group[0]) for group in _SAME_CAUSE if self.name in group), self.name)


@dataclass(frozen=True)
class Symptom:
    clause: str
    error: str | None
    origin: str | None
    needs: frozenset[str]
    unpromised: str | None

    @classmethod
    def of(cls, finding: Json) -> "Symptom":
        needs = frozenset(finding["needs"])
        return cls(finding["clause"], finding["error"], finding["origin"], needs, finding["reason"])

    def shows_in(self, finding: Json) -> bool:
        seen = Symptom.of(finding)
        return replace(seen, needs=self.needs) == self and self.needs <= seen.needs


def bugs(only: Collection[str], as_of: str | None = None) -> list[Bug]:
    """The cases that name a bad release: all, or those of the given bugs, libraries and releases."""
    found = [bug for file in sorted(ROOT.glob("corpora/*/*.toml")) if (bug := _read(file))]
    if as_of:
        listing = ["git", "ls-tree", "-r", "--name-only", as_of, "corpora"]
        then = subprocess.run(listing, cwd=ROOT, capture_output=True, text=True)
        if then.returncode:
            raise BenchError(f"cannot list the corpora of {as_of}: {then.stderr.strip()}")
        found = [bug for bug in found if str(bug.file.relative_to(ROOT)) in then.stdout.splitlines()]
    names = {bug: {bug.name, bug.bad.library, bug.bad.backend} for bug in found}
    if unknown := set(only).difference(*names.values()):
        raise BenchError(f"no bug, library or bad release in corpora/ is called {', '.join(sorted(unknown))}")
    return [bug for bug in found if not only or names[bug].intersection(only)]


def _read(file: Path) -> Bug | None:
    about = _about(file)
    if "bad" not in about:
        return None
    library, devices = about["library"], about.get("devices", "sim")
    good = Release(library, about["good"], devices) if "good" in about else None
    source = _table(file).get("real", {}).get("model", {}).get("source", "")
    model = source if source.startswith("type:") else None
    return Bug(file, about["title"], about["clause"], Release(library, about["bad"], devices), good, model)


def _table(file: Path) -> Json:
    return tomllib.loads(file.read_text(encoding="utf-8-sig"))


def _about(file: Path) -> Json:
    return dict(_table(file).get("about", {}))


def symptoms(offcheck: Offcheck, release: Release, its_bugs: Sequence[Bug]) -> dict[Bug, Symptom]:
    """What each corpus case does on its bad release."""
    files = [bug.file for bug in its_bugs]
    with offcheck.start("replay", release.backend, *files, "--devices", release.devices) as run:
        report = run.final_report()
    findings = report["findings"] + report["advisories"]
    # A finding's copy of the case keeps its `about`, which tells the cases of one replay apart.
    shown = {(_about(run.folder / each["case"])["title"], each["clause"]): each for each in findings}
    if silent := [bug.name for bug in its_bugs if (bug.title, bug.clause) not in shown]:
        raise BenchError(f"on {release.backend}, these do not break their clause: {', '.join(silent)}")
    # A replay lists all that is unusual in a case, and a search only what its finding cannot do without.
    needs = offcheck.answer("true-needs", release.backend, *files, "--devices", release.devices)
    return {
        bug: Symptom.of(shown[bug.title, bug.clause] | ({"needs": its} if its else {}))
        for bug, its in zip(its_bugs, needs, strict=True)
    }
