"""Running the offcheck command, and reading its reports."""

import json
import os
import re
import shlex
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parents[2]
_POLL_SECONDS = 1.0

Json = dict[str, Any]
Item = TypeVar("Item")
Result = TypeVar("Result")


class BenchError(Exception):
    """Something could not be measured. That is never counted as a miss."""


@dataclass(frozen=True)
class Run:
    """One command, which may still be running."""

    process: subprocess.Popen[bytes]
    folder: Path

    def reports(self) -> Iterator[Json]:
        """The report as it grows, ending with the final one."""
        file = self.folder / "report.json"
        while True:
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(_POLL_SECONDS)
                break
            if file.exists():
                yield json.loads(file.read_text())
        if self.process.returncode not in (0, 1, 3) or not file.exists():
            raise self.failure()
        report = json.loads(file.read_text())
        if not report["complete"]:
            raise self.failure()
        yield report

    def final_report(self) -> Json:
        *_, report = self.reports()
        return report

    def failure(self) -> BenchError:
        said = "\n".join(_log_of(self.folder).read_text(errors="replace").splitlines()[-15:])
        return BenchError(f"{self.folder.name} ended with status {self.process.returncode}:\n{said}")


@dataclass(frozen=True)
class Offcheck:
    program: Path
    out: Path

    def answer(self, *words: object) -> Any:
        """What one of the commands that serve this benchmark prints."""
        command = [str(word) for word in (self.program, *words)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise BenchError(f"{shlex.join(command)} failed: {done.stderr}")
        return json.loads(done.stdout)

    @contextmanager
    def start(
        self, verb: str, backend: str, *options: object, first_on_path: Path | None = None
    ) -> Iterator[Run]:
        """Runs a command in a folder of its own. Leaving the context stops it."""
        self.out.mkdir(parents=True, exist_ok=True)
        label = re.sub(r"[^\w.]+", "-", backend.split()[-1])
        folder = Path(mkdtemp(prefix=f"{verb}-{label}-", dir=self.out))
        command = [str(word) for word in (self.program, verb, backend, *options)]
        command += ["--no-scripts", "--out", str(folder)]
        env = dict(os.environ)
        if first_on_path:
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(first_on_path), env.get("PYTHONPATH")]))
        with _log_of(folder).open("wb") as log:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env)
        try:
            yield Run(process, folder)
        finally:
            process.send_signal(signal.SIGINT)
            process.wait()


def _log_of(folder: Path) -> Path:
    return folder.with_name(f"{folder.name}.log")


def in_parallel(work: Callable[[Item], Result], items: Sequence[Item], at_once: int) -> Iterator[Result]:
    """The results in order. After an error or Ctrl-C, nothing more is started."""
    pool = ThreadPoolExecutor(at_once)
    try:
        yield from pool.map(work, items)
    finally:
        pool.shutdown(cancel_futures=True)
