"""Searching each mutant with many seeds."""

import os
import shlex
import subprocess
from collections.abc import Collection, Sequence
from pathlib import Path
from statistics import median

from power.command import ROOT, BenchError, Offcheck, in_parallel

_PROGRAM = "offcheck-mutant"


def bench(offcheck: Offcheck, built: Path, mutants: Sequence[str], seeds: range, at_once: int) -> None:
    def search(mutant: str) -> list[int | None]:
        return _cases_to_kill(offcheck, built, mutant, seeds)

    print("Median and worst count the cases until a kill. Devices are simulated.")
    print(_row("mutant", "killed", "median", "worst"), flush=True)
    everything = []
    for mutant, counts in zip(mutants, in_parallel(search, mutants, at_once), strict=True):
        everything += counts
        print(_row(mutant, *_summary(counts)), flush=True)
    print(f"\n{_row(f'all {len(mutants)}', *_summary(everything))}")


def build() -> Path:
    for command in ([str(ROOT / "ci/setup")], ["cargo", "build", "--release", "--locked", "--bin", _PROGRAM]):
        if subprocess.run(command, cwd=ROOT, check=False).returncode:
            raise BenchError(f"{shlex.join(command)} failed")
    return ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / _PROGRAM


def listed(program: Path, only: Collection[str]) -> list[str]:
    listing = subprocess.run([program, "--list"], capture_output=True, text=True, check=False)
    if listing.returncode or not listing.stdout:
        raise BenchError(f"{program} lists no mutants: {listing.stderr}")
    mutants = [line.split("\t")[0] for line in listing.stdout.splitlines()]
    if unknown := set(only) - set(mutants):
        raise BenchError(f"no mutant is called {', '.join(sorted(unknown))}: see {program} --list")
    return [mutant for mutant in mutants if not only or mutant in only]


def _cases_to_kill(offcheck: Offcheck, program: Path, mutant: str, seeds: range) -> list[int | None]:
    """`None` for a seed on which the mutant survives a default run."""
    backend = f"cmd:{shlex.join([str(program), mutant])}"
    return list(offcheck.answer("cases-to-kill", backend, "--seeds", *seeds))


def _summary(counts: Sequence[int | None]) -> tuple[str, str, str]:
    kills = [count for count in counts if count is not None]
    rate = f"{len(kills)}/{len(counts)}"
    return (rate, f"{median(kills):g}", str(max(kills))) if kills else (rate, "", "")


def _row(*cells: str) -> str:
    return "{:<40} {:>9} {:>7} {:>6}".format(*cells).rstrip()
