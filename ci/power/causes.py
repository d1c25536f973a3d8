"""Counting the findings that a search gives for each cause, where the causes are known."""

import random
import shlex
import shutil
import tomllib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from power.command import ROOT, BenchError, Json, Offcheck, in_parallel

_GROUPS_OF_EACH_SIZE = 10
_MUTANT_CASES, _LIBRARY_CASES = 500, 1000

Counts = dict[str, int]
"""For each cause, the number of findings that are its."""


def bench(offcheck: Offcheck, program: Path, mutants: Sequence[str], seed: int, at_once: int) -> None:
    if len(mutants) < 3:
        raise BenchError("--causes needs at least three mutants")
    dice = random.Random(seed)
    groups = [dice.sample(mutants, size) for size in (2, 3) for _ in range(_GROUPS_OF_EACH_SIZE)]
    cures = tomllib.loads(Path(__file__).with_name("cures.toml").read_text())
    print("The findings for each cause. Devices are simulated.")
    _show("Mutants", *in_parallel(lambda group: _of_mutants(offcheck, program, group, seed), groups, at_once))
    _show("Cures", *in_parallel(lambda it: _of_cures(offcheck, it, cures[it], seed), list(cures), at_once))


def _show(title: str, *searches: Counts) -> None:
    for counts in searches:
        print("  " + ", ".join(f"{cause} {count}" for cause, count in counts.items()))
    found = [count for counts in searches for count in counts.values() if count]
    none = sum(map(len, searches)) - len(found)
    ratio = sum(found) / max(len(found), 1)
    print(f"{title}: {sum(found)} findings for {len(found)} causes, {ratio:.2f} each. {none} more got none.")


def _of_mutants(offcheck: Offcheck, program: Path, group: Sequence[str], seed: int) -> Counts:
    """A finding belongs to the first mutant that fails its case alone."""

    def backend(*mutants: str) -> str:
        return f"cmd:{shlex.join([str(program), '+'.join(mutants)])}"

    left, counts = _search(offcheck, backend(*group), _MUTANT_CASES, seed), {}
    for mutant in group:
        its = {case for case, broken in _replay(offcheck, backend(mutant), list(left)).items() if broken}
        counts[mutant], left = len(its), {case: left[case] for case in left.keys() - its}
    return counts


def _of_cures(offcheck: Offcheck, library: str, cures: Mapping[str, Json], seed: int) -> Counts:
    """A finding belongs to the first patch with which its case breaks none of its clauses."""
    left, counts = _search(offcheck, library, _LIBRARY_CASES, seed), {}
    for name, cure in cures.items():
        witness = ROOT / "corpora" / library / f"{cure['case']}.toml"
        folder = _patched(library, cure["edits"], offcheck.out / f"{library}-{name}")
        broken = _replay(offcheck, library, [witness, *left], folder)
        if broken[witness]:
            raise BenchError(f"the patch {name} does not cure {cure['case']}")
        its = {case for case, clauses in left.items() if clauses.isdisjoint(broken[case])}
        counts[name], left = len(its), {case: left[case] for case in left.keys() - its}
    return counts


def _search(offcheck: Offcheck, backend: str, cases: int, seed: int) -> dict[Path, set[str]]:
    """The case of each cause that is reported, with the clauses that it breaks."""
    found = defaultdict(set)
    with offcheck.start(
        "run", backend, "--no-known", "--jobs=1", f"--cases={cases}", f"--seed={seed}"
    ) as run:
        for finding in run.final_report()["findings"]:
            found[run.folder / finding["case"]].add(finding["clause"])
    return found


def _replay(
    offcheck: Offcheck, backend: str, cases: Sequence[Path], first_on_path: Path | None = None
) -> dict[Path, list[str]]:
    if not cases:
        return {}
    with offcheck.start("replay", backend, *cases, first_on_path=first_on_path) as run:
        return {Path(each["file"]): each["broken"] for each in run.final_report()["replays"]}


def _patched(library: str, edits: Sequence[Sequence[str]], folder: Path) -> Path:
    """Makes `folder` hold a copy of the installed library, with the edits."""
    package = library.replace("-", "_")
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise BenchError(f"{library} is not installed")
    shutil.copytree(Path(spec.origin).parent, folder / package, dirs_exist_ok=True)
    for name, old, new in edits:
        file = folder / package / name
        if old not in (text := file.read_text()):
            raise BenchError(f"{package}/{name} does not have {old!r}")
        file.write_text(text.replace(old, new))
    return folder
