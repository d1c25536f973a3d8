"""What a command costs, with every process below it."""

import ctypes
import json
import os
import resource
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from threading import Event, Thread

from power.command import ROOT, BenchError, Json

_PR_SET_CHILD_SUBREAPER = 36
_SAMPLE_SECONDS = 0.01


@dataclass(frozen=True)
class Cost:
    report: Json
    seconds: float
    cpu_seconds: float
    memory: list[tuple[float, float]]
    """Anonymous resident MiB, with the seconds since its start. Empty unless it was asked for."""


class Meter:
    def __init__(self, out: Path) -> None:
        self._out = out
        out.mkdir(parents=True, exist_ok=True)
        for package in ("offcheck", "offcheck-reference-backend"):
            output_of("cargo", "build", "--quiet", "--profile=dist", "--locked", "--package", package)
        self._program = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "dist/offcheck"
        # A worker's fork outlives its parent when both are killed, and its CPU time would go with it.
        if ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
            raise BenchError("cannot adopt the processes that offcheck leaves to be reaped")

    def folder(self, name: str) -> Path:
        return Path(mkdtemp(prefix=f"{name}-", dir=self._out))

    def offcheck(
        self, *arguments: object, watch_memory: bool = False, statuses: tuple[int, ...] = (0,)
    ) -> Cost:
        out = self.folder(str(arguments[0]))
        command = [str(word) for word in (self._program, *arguments, "--no-scripts", "--out", out)]
        memory: list[tuple[float, float]] = []
        cpu_before, started, ended = _cpu_of_children(), time.monotonic(), Event()

        def sample(pid: int) -> None:
            while watch_memory and not ended.wait(_SAMPLE_SECONDS):
                memory.append((time.monotonic() - started, _anonymous_mib(pid)))

        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            Thread(target=sample, args=(process.pid,), daemon=True).start()
            lines = list(process.stdout or ())
            ended.set()
        seconds = time.monotonic() - started
        with suppress(ChildProcessError):
            while True:
                os.wait()
        if process.returncode not in statuses:
            said = "".join(lines[-30:])
            raise BenchError(
                f"offcheck {arguments[0]} {arguments[1]} exited with {process.returncode}:\n{said}"
            )
        report = json.loads((out / "report.json").read_text())
        return Cost(report, seconds, _cpu_of_children() - cpu_before, memory)


def output_of(*command: object) -> str:
    words = [str(word) for word in command]
    done = subprocess.run(words, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        raise BenchError(f"{' '.join(words)} exited with {done.returncode}")
    return done.stdout


def row(what: str, measured: float, baseline: float, unit: str) -> None:
    print(f"{what:<62} {measured:>9.2f} / {baseline:>8.2f} {unit:<3} = {measured / baseline:.2f}", flush=True)


def _cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _anonymous_mib(pid: int) -> float:
    """Of a process and its descendants. One that has just ended has none."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
        lists = [file.read_text() for file in Path(f"/proc/{pid}/task").glob("*/children")]
    except OSError:
        return 0
    own = sum(int(line.split()[1]) for line in status.splitlines() if line.startswith("RssAnon:"))
    return own / 1024 + sum(_anonymous_mib(int(child)) for child in " ".join(lists).split())
