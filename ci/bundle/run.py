"""Runs the same cases on real and on simulated CUDA devices, and compares the verdicts.

Use the Python 3.12 that has torch 2.11.0. Exit status: 0 no difference, 1 a difference, 2 bad usage,
3 a run could not finish.
"""

import argparse
import importlib.metadata
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from verdicts import Json, common_declaration, differences, findings, model_differences

HERE = Path(__file__).resolve().parent
BACKENDS = ("reference", "accelerate", "compressed-tensors", "diffusers", "cache-dit")
# For each library, an architecture that holds and one that is known to break.
MODELS = {
    "transformers": ("llama", "rwkv"),
    "peft": ("llama", "gpt2"),
    "diffusers": ("DDPMPipeline", "SD3Transformer2DModel"),
}
CHECKS = ("trees", "models", "races")
SIDES = {"cuda": "real", "sim": "simulated"}
TORCH = "2.11.0"


def fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(3)


def set_up(out: Path) -> None:
    """Points the command and its workers at this torch, and at what the bundle brings."""
    try:
        torch = importlib.metadata.distribution("torch")
    except importlib.metadata.PackageNotFoundError:
        fail(f"{sys.executable} has no torch")
    if sys.version_info[:2] != (3, 12) or torch.version.partition("+")[0] != TORCH:
        found = f"{sys.version.split()[0]} and {torch.version}"
        fail(f"the bundle is for Python 3.12 and torch {TORCH}, not {found}")
    libraries = [str(torch.locate_file("torch/lib")), os.environ.get("LD_LIBRARY_PATH")]
    os.environ.update(
        LD_LIBRARY_PATH=os.pathsep.join(filter(None, libraries)),
        PYTHONPATH=str(HERE / "site"),
        PYTHONHASHSEED="0",
        OFFCHECK_PYTHON=sys.executable,
        OFFCHECK_SIMCUDA_LIB=str(HERE / "libsimcuda.so"),
        OFFCHECK_CACHE=str(out.resolve() / "cache"),
    )


def worker(backend: str) -> list[str]:
    if backend == "reference":
        return [str(HERE / "bin" / "offcheck-reference-worker")]
    return [sys.executable, "-P", "-m", "offcheck.worker", backend]


def declaration(backend: str, devices: str) -> Json:
    hello = json.dumps({"hello": {"protocol": 1, "devices": devices}}) + "\n"
    ended = subprocess.run(worker(backend), input=hello, capture_output=True, text=True)
    reply: dict[str, Json] = json.loads(ended.stdout.partition("\n")[0] or "{}")
    if "hello" not in reply:
        said = reply["error"]["message"] if "error" in reply else ended.stderr
        fail(f"{backend} does not start on {SIDES[devices]} devices: {said}")
    return reply["hello"]


def offcheck(arguments: list[str], devices: str, out: Path) -> Json:
    command = [f"{HERE}/bin/offcheck", *arguments, "--devices", devices, "--out", str(out)]
    # With a GPU in sight, offcheck would offer a script only if it showed its bug there.
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if devices == "sim" else {}
    ended = subprocess.run(command, capture_output=True, text=True, env=os.environ | hidden)
    if ended.returncode not in (0, 1):
        fail(f"{out.name}:\n{ended.stdout}{ended.stderr}")
    report: Json = json.loads((out / "report.json").read_text())
    return report


def search(backend: str, devices: str, common: Json, seed: int, options: argparse.Namespace) -> Json:
    out = options.out / f"{backend}-{SIDES[devices]}-{seed}"
    narrowed = shlex.join([sys.executable, str(HERE / "narrow.py"), json.dumps(common), *worker(backend)])
    # One job, so that both sides meet their failures in one order.
    effort = ["--seed", str(seed), "--cases", str(options.cases), "--jobs", "1"]
    report = offcheck(["run", f"cmd:{narrowed}", *effort], devices, out)
    held = sum(tally["status"] == "held" for tally in report["clauses"].values())
    print(
        f"{backend}, seed {seed}, {common['accelerators']} {SIDES[devices]} device(s): "
        f"{report['cases']} cases, {held} clauses held, {len(findings(report))} findings",
        flush=True,
    )
    return report


def check_trees(sides: list[str], options: argparse.Namespace) -> Iterator[str]:
    for backend in options.backends:
        common = common_declaration([declaration(backend, devices) for devices in sides])
        for seed in options.seeds:
            reports = [search(backend, devices, common, seed, options) for devices in sides]
            if not options.simulated_only:
                yield from (f"{backend}, seed {seed}: {each}" for each in differences(*reports))


def check_models(sides: list[str], options: argparse.Namespace) -> Iterator[str]:
    for library, types in MODELS.items():
        arguments = ["run", library, "--seed=1", "--no-scripts", *(f"--model=type:{each}" for each in types)]
        reports = [
            offcheck(arguments, side, options.out / f"{library}-models-{SIDES[side]}") for side in sides
        ]
        for side, report in zip(sides, reports, strict=True):
            statuses = ", ".join(f"{name} {model['status']}" for name, model in report["models"].items())
            print(f"{library} on {SIDES[side]} devices: {statuses}", flush=True)
        if not options.simulated_only:
            yield from (f"{library}: {each}" for each in model_differences(*reports))


def check_races(sides: list[str], options: argparse.Namespace) -> Iterator[str]:
    """Each race that the simulator finds in the bundled cases should give a wrong value under a delay."""
    simulated = {"the simulator": ["-m", "offcheck.simcuda", "--races"]}
    delayed = {
        f"a delay on the {which} stream": [str(HERE / "delay.py"), which] for which in ("side", "default")
    }
    for cases in sorted((HERE / "races").iterdir()):
        out = options.out / f"{cases.name}-races"
        for finding in offcheck(["replay", cases.name, str(cases)], "sim", out)["findings"]:
            if finding["invariant"] != "no-race":
                continue
            if not finding["script"]:
                yield f"{out / finding['case']}: the race has no script"
                continue
            script, ways = out / finding["script"], simulated if options.simulated_only else delayed
            runs = {
                way: subprocess.run([sys.executable, *ways[way], script], capture_output=True) for way in ways
            }
            if shown := [way for way, ended in runs.items() if ended.returncode == 1]:
                print(f"{script} shows its race with {' and with '.join(shown)}", flush=True)
            else:
                yield f"{script}: the race does not show (exit {[it.returncode for it in runs.values()]})"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=CHECKS)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS, help="for the trees")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1], metavar="N")
    parser.add_argument("--cases", type=int, default=300, metavar="N", help="for each backend and seed")
    parser.add_argument("--out", type=Path, default=Path("offcheck-out"), metavar="DIR")
    parser.add_argument(
        "--simulated-only", action="store_true", help="try the bundle without a GPU, which compares nothing"
    )
    return parser.parse_args()


def main() -> int:
    options = parse()
    set_up(options.out)
    sides = ["sim"] if options.simulated_only else list(SIDES)
    checks = {"trees": check_trees, "models": check_models, "races": check_races}
    found = [each for name in options.checks for each in checks[name](sides, options)]
    if found:
        print("\n".join(found))
    elif options.simulated_only:
        print("SIMULATED ONLY: the bundle runs here. No real GPU was used, and nothing was compared.")
    else:
        print("Real and simulated devices gave the same verdicts.")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
