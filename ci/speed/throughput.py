"""Cases per CPU second against the baseline, and what a second job adds."""

import json
import os
import sys
from pathlib import Path
from statistics import mean

from power.command import Json

from speed.measure import Meter, output_of, row

_HERE = Path(__file__).parent
# Passes over the baseline's cases: enough that the noise of a start-up, which is subtracted, is small.
_PASSES = {"reference": 12, "accelerate": 4}
_GENERATED_CASES = 3000
_JOB_CASES = 2000


def against_baseline(meter: Meter) -> None:
    # Waking an idle core costs CPU time that a run, which keeps every core busy, does not pay.
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        _against_baseline(meter)
    finally:
        os.sched_setaffinity(0, cores)


def _against_baseline(meter: Meter) -> None:
    baseline = json.loads(output_of(sys.executable, "-P", _HERE / "baseline.py"))
    cases, rate = baseline["cases"], len(baseline["cases"]) / baseline["seconds"]
    size = mean(len(case["is_sequential"]) for case in cases)
    share = sum(case["library_seconds"] for case in cases) / baseline["seconds"]
    print(f"The baseline: {len(cases)} cases of {size:.1f} modules, {share:.0%} of the time in accelerate.")

    folder = meter.folder("cases")
    for index, case in enumerate(cases):
        (folder / f"{index:03}.toml").write_text(_as_case(case))
    log = meter.folder("library") / "seconds"
    os.environ["OFFCHECK_BENCH_LOG"] = str(log)
    for name, backend in (("reference", "reference"), ("accelerate", _HERE / "timed_accelerate.py")):
        replay = ("replay", backend, "--same-process", "--devices=cpu")
        idle = meter.offcheck(*replay, folder / "000.toml")
        log.unlink(missing_ok=True)
        whole = meter.offcheck(*replay, *[folder] * _PASSES[name])
        seconds = whole.cpu_seconds - idle.cpu_seconds
        row(f"{name}, the baseline's cases per CPU second", (whole.report["cases"] - 1) / seconds, rate, "")
        if log.exists():
            row(
                "  CPU time inside accelerate / in all",
                sum(map(float, log.read_text().split())),
                seconds,
                "s",
            )

    typical = min(range(len(cases)), key=lambda index: abs(len(cases[index]["is_sequential"]) - size))
    search = (
        "run",
        "reference",
        "--from",
        folder / f"{typical:03}.toml",
        "--devices=cpu",
        "--jobs=1",
        "--seed=1",
    )
    idle = meter.offcheck(*search, "--cases=20")
    whole = meter.offcheck(*search, f"--cases={_GENERATED_CASES + 20}")
    own_rate = _GENERATED_CASES / (whole.cpu_seconds - idle.cpu_seconds)
    row("reference, generated steps and faults on a tree of that size", own_rate, rate, "")


def _as_case(case: Json) -> str:
    """A layer norm becomes a linear layer, which also has two parameters."""
    modules = [
        f'{{ path = "{path}", kind = "{"sequential" if is_sequential else "linear"}" }}'
        for path, is_sequential in case["is_sequential"].items()
    ]
    targets = ", ".join(f'{key} = "{target}"' for key, target in case["map"].items())
    steps = [f'{{ op = "dispatch", map = {{ {targets} }} }}', *['{ op = "forward" }'] * 3]
    return f"format = 1\nmodules = [{', '.join(modules)}]\nsteps = [{', '.join(steps)}]\n"


def two_jobs(meter: Meter) -> None:
    def rate(jobs: int) -> float:
        options = (f"--jobs={jobs}", f"--cases={_JOB_CASES}", "--seed=1")
        report = meter.offcheck("run", "accelerate", *options, statuses=(0, 1)).report
        return float(report["cases"] / report["seconds"])

    row("accelerate, simulated devices, cases a second: 2 jobs / 1", rate(2), rate(1), "")
