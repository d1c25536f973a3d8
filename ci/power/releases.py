"""Searching each bad release with no corpus or known failures, alone or against its fixed one."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median

from power import corpus
from power.command import BenchError, Json, Offcheck, in_parallel
from power.corpus import Bug, Release
from power.matching import Matcher

Outcomes = dict[Bug, Json | None]


@dataclass(frozen=True)
class Effort:
    seconds: int
    jobs: int
    seed: int


@dataclass(frozen=True, order=True)
class _Search:
    release: Release
    options: tuple[str, ...]
    """Those that say what is searched."""


def bench(
    offcheck: Offcheck, bugs: Collection[Bug], effort: Effort, parallel: int, regressions: bool
) -> None:
    """With `regressions`, only fixed bugs count, and the good release of each is its baseline."""
    by_release: dict[_Search, list[Bug]] = defaultdict(list)
    for bug in (bug for bug in bugs if bug.good or not regressions):
        against = (
            [f"--baseline={bug.good.backend}", "--no-corpus"] if regressions and bug.good else ["--no-known"]
        )
        by_release[_Search(bug.bad, (*against, *[f"--model={bug.model}"] * bool(bug.model)))].append(bug)

    def search(each: _Search) -> Outcomes | BenchError:
        try:
            return _search(offcheck, each, by_release[each], effort, regressions)
        except BenchError as error:
            # The whole takes up to an hour, so one release must not cost the others' results.
            return error

    print(f"At most {effort.seconds} s and {effort.jobs} worker(s) a release. `sim` devices are simulated.")
    print(_row("bug", "release", "devices", "result", "seconds", "modules", "steps"), flush=True)
    outcomes: Outcomes = {}
    errors = []
    for result in in_parallel(search, sorted(by_release), parallel):
        if isinstance(result, BenchError):
            errors.append(str(result))
        else:
            outcomes.update(result)
            print("\n".join(_outcome_row(*each) for each in result.items()), flush=True)
    _print_totals(outcomes)
    if errors:
        raise BenchError("the totals leave out the releases that could not be searched\n" + "\n".join(errors))


def _search(
    offcheck: Offcheck, search: _Search, bugs: Sequence[Bug], effort: Effort, regressions: bool
) -> Outcomes:
    release = search.release
    symptoms = corpus.symptoms(offcheck, release, bugs)
    if regressions:
        # A baseline makes a finding of an advisory, and then no reason is given for it.
        symptoms = {bug: replace(symptom, unpromised=None) for bug, symptom in symptoms.items()}
    options = [*search.options, "--devices", release.devices]
    options += [f"--time={effort.seconds}", f"--jobs={effort.jobs}", f"--seed={effort.seed}"]
    found: dict[Bug, Json] = {}
    with offcheck.start("run", release.backend, *options) as run:
        matcher = Matcher(offcheck, symptoms, run.folder)
        for report in run.reports():
            if regressions:
                report |= {"advisories": [], "findings": _new_within(report["findings"], effort.seconds)}
            found = matcher.match(report, final=report["complete"])
            if len(found) == len(bugs):
                break
    return {bug: found.get(bug) for bug in bugs}


def _new_within(findings: Sequence[Json], seconds: int) -> list[Json]:
    """A search overruns its time by the imports for generated models, and by its last cases."""
    timely = (it for it in findings if not it["known"] and it["found_after_seconds"] <= seconds)
    return [it | {"alike": _new_within(it.get("alike", ()), seconds)} for it in timely]


def _measures(finding: Json) -> tuple[float, int, int]:
    return round(finding["found_after_seconds"], 1), finding["modules"], len(finding["steps"])


def _row(*cells: object) -> str:
    return "{:<40} {:<16} {:<7} {:<6} {:>7} {:>7} {:>5}".format(*cells).rstrip()


def _outcome_row(bug: Bug, finding: Json | None) -> str:
    result: tuple[object, ...] = ("advice" if finding else "missed", "", "", "")
    if finding and not finding["is_advice"]:
        result = ("found", *_measures(finding))
    return _row(bug.name, bug.bad.version, bug.bad.devices, *result)


def _print_totals(outcomes: Mapping[Bug, Json | None]) -> None:
    def share(bugs: Collection[Bug]) -> str:
        return f"{sum(outcomes[bug] is not None for bug in bugs)} of {len(bugs)}"

    fixed = {bug for bug in outcomes if bug.good}
    print(f"\nFound {share(outcomes)}: {share(fixed)} fixed, {share(outcomes.keys() - fixed)} live.")
    found = {bug.cause for bug, finding in outcomes.items() if finding}
    advised = found - {bug.cause for bug, finding in outcomes.items() if finding and not finding["is_advice"]}
    causes = {bug.cause for bug in outcomes}
    print(
        f"That is {len(found)} of {len(causes)} distinct causes, {len(advised)} of them only as advisories."
    )
    if measures := [
        _measures(finding) for finding in outcomes.values() if finding and not finding["is_advice"]
    ]:
        seconds, modules, steps = map(median, zip(*measures, strict=True))
        print(f"Medians of those found: {seconds:.1f} s, {modules:g} modules, {steps:g} steps.")
