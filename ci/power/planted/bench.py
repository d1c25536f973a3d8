"""Trying each fault on both sides, and counting."""

import json
import shutil
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from power.command import BenchError, Json, Offcheck, in_parallel
from power.planted import pool
from power.planted.own_tests import FILES, OwnTests
from power.planted.pool import Fault
from power.releases import Effort

_KINDS = {
    (True, True): "both",
    (True, False): "only ours",
    (False, True): "only theirs",
    (False, False): "neither",
}


@dataclass(frozen=True)
class Sample:
    half: str
    size: int
    only: Collection[str]
    """Libraries, and ids of faults."""


def bench(offcheck: Offcheck, sample: Sample, effort: Effort, parallel: int) -> None:
    print(f"The {sample.half} half, at most {effort.seconds} s and {effort.jobs} worker(s) a fault.")
    print("Devices are simulated.", flush=True)
    ids = set(sample.only) - FILES.keys()
    pools = {name: pool.of_library(name) for name in [each for each in FILES if each in sample.only] or FILES}
    halves = {name: [it for it in faults if it.half == sample.half] for name, (_, faults) in pools.items()}
    if unknown := ids - {fault.id for faults in halves.values() for fault in faults}:
        raise BenchError(f"no library, and no fault of this half, is called {', '.join(sorted(unknown))}")
    for library, half in halves.items():
        faults = [fault for fault in half if not ids or fault.id in ids][: sample.size]
        if faults:
            contest = _Contest(offcheck, library, pools[library][0], effort)
            print(f"\n{library}: {len(faults)} of {len(half)} faults. ", end="")
            print(
                f"{len(contest.tests.passing)} of its {contest.tests.ran} tests pass without one.", flush=True
            )
            results = []
            for fault, result in zip(faults, in_parallel(contest.try_out, faults, parallel), strict=True):
                results.append(result)
                print(_row(fault, result), flush=True)
            print(*totals(results), sep="\n")


class _Contest:
    def __init__(self, offcheck: Offcheck, library: str, package: Path, effort: Effort) -> None:
        self._offcheck, self._library, self._package, self._effort = offcheck, library, package, effort
        self._release = f"{library}=={version(library)}"
        self._folder = offcheck.out / self._release
        self.tests = OwnTests(library, package, self._folder / "theirs")

    def try_out(self, fault: Fault) -> Json:
        effort = f"ours-{self._effort.seconds}s-{self._effort.jobs}-{self._effort.seed}"
        theirs = self._kept("theirs", fault, lambda package: {"test": self.tests.catcher(fault, package)})
        return theirs | self._kept(effort, fault, partial(self._search, fault))

    def _kept(self, side: str, fault: Fault, measure: Callable[[Path], Json]) -> Json:
        """The whole takes hours, so a run with the same `--out` goes on where the last one stopped."""
        file = self._folder / side / f"{fault.id}.json"
        if not file.exists():
            with self._planted(fault) as package:
                result = measure(package)
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(result))
        return dict(json.loads(file.read_text()))

    @contextmanager
    def _planted(self, fault: Fault) -> Iterator[Path]:
        with TemporaryDirectory(prefix="offcheck-planted-") as folder:
            package = Path(shutil.copytree(self._package, Path(folder, self._package.name)))
            file = Path(folder, fault.file)
            file.write_bytes(fault.planted_in(file.read_bytes()))
            yield package

    def _search(self, fault: Fault, package: Path) -> Json:
        # A seed for each fault, so that no one seed's luck decides the whole.
        seed = (self._effort.seed + int(fault.id, 16)) % 10**9
        options = [f"--baseline={self._release}", "--fail-fast", f"--seed={seed}"]
        options += [f"--time={self._effort.seconds}", f"--jobs={self._effort.jobs}"]
        started = time.monotonic()
        with self._offcheck.start("run", self._library, *options, first_on_path=package.parent) as run:
            status = run.process.wait()
        if status not in (0, 1, 3):
            raise run.failure()
        result = {"status": status, "seconds": time.monotonic() - started, "report": run.folder.name}
        findings = json.loads((run.folder / "report.json").read_text())["findings"] if status == 1 else []
        new = [finding for finding in findings if not finding["known"]]
        return result | (
            {"clause": new[0]["clause"], "searched": new[0]["found_after_seconds"]} if new else {}
        )


def _kind(result: Json) -> str:
    return _KINDS[result["status"] == 1, result["test"] is not None]


def _row(fault: Fault, result: Json) -> str:
    ours = result.get("clause", "no verdict" if result["status"] == 3 else "")
    place = f"{fault.file.partition('/')[2]}:{fault.lines[0]} {fault.function}"
    edit = f"{fault.old[:70]} -> {fault.new[:40]}"
    return f"{fault.id} {_kind(result):<11} {result['seconds']:>4.0f} s {ours:<28} {place}: {edit}"


def totals(results: list[Json]) -> Iterator[str]:
    counts = Counter(map(_kind, results))
    yield ", ".join(f"{kind} {counts[kind]}" for kind in _KINDS.values())
    ours, theirs = counts["both"] + counts["only ours"], counts["both"] + counts["only theirs"]
    if theirs:
        yield f"We catch {counts['both'] / theirs:.0%} of theirs, and {ours / theirs:.2f} times as many."
    if caught := [result for result in results if "searched" in result]:
        whole, searched = (median(result[key] for result in caught) for key in ("seconds", "searched"))
        yield f"The median catch takes {whole:.1f} s from start to exit, and {searched:.1f} s of search."
