"""Searching each mutant with many seeds."""

import os
import shlex
import subprocess
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from power.command import ROOT, BenchError, Offcheck, in_parallel

_PROGRAM = "offcheck-mutant"


@dataclass(frozen=True)
class Mutant:
    name: str
    devices: str


def bench(
    offcheck: Offcheck, program: Path | None, only: Collection[str], seeds: range, at_once: int
) -> None:
    built = program.absolute() if program else _build()
    mutants = _listed(built, only)

    def search(mutant: Mutant) -> list[int | None]:
        return [_cases_to_kill(offcheck, built, mutant, seed) for seed in seeds]

    print("Median and worst count the cases until a kill. `sim` devices are simulated.")
    print(_row("mutant", "devices", "killed", "median", "worst"), flush=True)
    everything = []
    for mutant, counts in zip(mutants, in_parallel(search, mutants, at_once), strict=True):
        everything += counts
        print(_row(mutant.name, mutant.devices, *_summary(counts)), flush=True)
    print(f"\n{_row(f'all {len(mutants)}', '', *_summary(everything))}")


def _build() -> Path:
    for command in ([str(ROOT / "ci/setup")], ["cargo", "build", "--release", "--locked", "--bin", _PROGRAM]):
        if subprocess.run(command, cwd=ROOT, check=False).returncode:
            raise BenchError(f"{shlex.join(command)} failed")
    return ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / _PROGRAM


def _listed(program: Path, only: Collection[str]) -> list[Mutant]:
    listing = subprocess.run([program, "--list"], capture_output=True, text=True, check=False)
    if listing.returncode or not listing.stdout:
        raise BenchError(f"{program} lists no mutants: {listing.stderr}")
    rows = [line.split("\t") for line in listing.stdout.splitlines()]
    mutants = [Mutant(name, devices) for name, _, devices, *_ in rows]
    if unknown := set(only) - {mutant.name for mutant in mutants}:
        raise BenchError(f"no mutant is called {', '.join(sorted(unknown))}: see {program} --list")
    return [mutant for mutant in mutants if not only or mutant.name in only]


def _cases_to_kill(offcheck: Offcheck, program: Path, mutant: Mutant, seed: int) -> int | None:
    """`None` if the mutant survives a default run. With one job, the count depends only on the seed."""
    backend = f"cmd:{shlex.join([str(program), mutant.name])}"
    options = ["--fail-fast", "--jobs", 1, "--seed", seed, "--devices", mutant.devices]
    with offcheck.start("run", backend, *options) as run:
        findings = run.final_report()["findings"]
    return min((int(finding["found_after_cases"]) for finding in findings), default=None)


def _summary(counts: Sequence[int | None]) -> tuple[str, str, str]:
    kills = [count for count in counts if count is not None]
    rate = f"{len(kills)}/{len(counts)}"
    return (rate, f"{median(kills):g}", str(max(kills))) if kills else (rate, "", "")


def _row(*cells: str) -> str:
    return "{:<40} {:<7} {:>9} {:>7} {:>6}".format(*cells).rstrip()
