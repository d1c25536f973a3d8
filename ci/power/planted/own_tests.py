"""A library's own offloading tests, from its source release, on simulated devices."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from power.command import ROOT, BenchError, Json
from power.planted.plugin import COLLECTION
from power.planted.pool import Fault

# The source release of diffusers has no tests.
FILES = {
    "accelerate": [
        f"tests/test_{name}.py" for name in ("big_modeling", "hooks", "modeling_utils", "offload")
    ],
    "compressed-tensors": ["tests/test_offload"],
    "diffusers": [],
}
_NEEDS = "parameterized==0.9.0"
_SURVEY_SECONDS = 1800


class OwnTests:
    def __init__(self, library: str, package: Path, folder: Path) -> None:
        """Fetches them into `folder`, and runs them without a fault, unless that is done."""
        self._files, self._package, self._folder = FILES[library], package, folder
        survey = folder / "survey.json"
        if self._files and not survey.exists():
            self._fetch(library)
            survey.write_text(json.dumps(self._run(package, None, _SURVEY_SECONDS)))
        notes: dict[str, Json] = json.loads(survey.read_text()) if self._files else {}
        self._on_import = notes.pop(COLLECTION, {}).get("lines", [])
        self.ran = len(notes)
        self.passing = {test: note for test, note in notes.items() if note["outcome"] == "passed"}
        if self._files and not self.passing:
            raise BenchError(f"none of the tests of {library} passes: see {folder / 'pytest.log'}")

    def catcher(self, fault: Fault, faulty_package: Path) -> str | None:
        """The first test that fails, crashes or hangs with the fault, and passes without it."""

        def reach(lines: list[list[object]]) -> bool:
            return any([fault.file, line] in lines for line in range(fault.lines[0], fault.lines[1] + 1))

        # A test that never runs the line cannot notice it. The quickest go first.
        tests = [
            name for name, note in self.passing.items() if reach(note["lines"]) or reach(self._on_import)
        ]
        tests.sort(key=lambda name: self.passing[name]["seconds"])
        while tests:
            seconds = 120 + 5 * sum(self.passing[name]["seconds"] for name in tests)
            failed = _first_failure(self._run(faulty_package, tests, seconds))
            if failed is None:
                return None
            so_far = tests[: tests.index(failed) + 1] if failed in tests else tests[:1]
            anyway = _first_failure(self._run(self._package, so_far, seconds))
            if anyway is None:
                return failed
            if anyway not in tests:
                raise BenchError(f"the tests no longer start: see {self._folder / 'pytest.log'}")
            tests.remove(anyway)
        return None

    def _fetch(self, library: str) -> None:
        release = f"{library}=={version(library)}"
        _pip("download", "--no-binary", library, "--dest", self._folder, release)
        _pip("install", "--upgrade", "--target", self._folder / "needs", _NEEDS)
        # Before Python 3.11.4, `tarfile` cannot keep an archive within its folder.
        archive = next(self._folder.glob("*.tar.gz"))
        subprocess.run(["tar", "-xf", archive, f"--one-top-level={self._folder / 'source'}"], check=True)

    def _run(self, package: Path, tests: list[str] | None, seconds: float) -> dict[str, Json]:
        """The last note on each test that was started."""
        with TemporaryDirectory() as scratch, (self._folder / "pytest.log").open("w") as log:
            notes, only = Path(scratch, "notes"), Path(scratch, "only")
            notes.touch()
            only.write_text(json.dumps(tests))
            command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--sim-cuda=2"]
            command += ["-p", "offcheck.simcuda.pytest_plugin", "-p", "power.planted.plugin"]
            command += [f"--notes={notes}", f"--package={package}", f"--basetemp={scratch}/tmp"]
            command += ["--exitfirst", f"--only-tests={only}"] if tests else []
            first = [] if package == self._package else [package.parent]
            path = os.pathsep.join(map(str, [*first, self._folder / "needs", ROOT / "ci"]))
            env = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
            source = next((self._folder / "source").iterdir())
            with suppress(subprocess.TimeoutExpired):
                subprocess.run(
                    [*command, *self._files], cwd=source, env=env, stdout=log, stderr=log, timeout=seconds
                )
            found = {note["test"]: note for note in map(json.loads, notes.read_text().splitlines())}
        return found or {COLLECTION: {"outcome": "failed"}}


def _first_failure(notes: dict[str, Json]) -> str | None:
    return next((test for test, note in notes.items() if note["outcome"] in ("failed", "started")), None)


def _pip(verb: str, *arguments: object) -> None:
    command = [sys.executable, "-m", "pip", verb, "--quiet", "--no-deps", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise BenchError(f"pip cannot {verb} {arguments[-1]}:\n{done.stderr}")
