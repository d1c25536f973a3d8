"""`python -m offcheck.simcuda SCRIPT`: runs a script on simulated devices, with its own exit status.

With `--races`, a race makes the status 1.
"""

import argparse
import runpy
import sys
from pathlib import Path

from offcheck import simcuda
from offcheck.simcuda import _races

# Apart from 1, which a script may use for a verdict.
_CANNOT_START = 2


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m offcheck.simcuda", description="Runs a Python script on simulated CUDA devices."
    )
    parser.add_argument("--count", type=int, default=2, metavar="N", help="how many devices (default: 2)")
    parser.add_argument(
        "--reuse",
        choices=("never", "immediate"),
        help="whether a freed address goes to the next allocation of its size",
    )
    parser.add_argument(
        "--races", action="store_true", help="report races between streams, and exit with 1 if there are any"
    )
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script")
    options = parser.parse_args()
    if not options.script.is_file():
        parser.error(f"there is no file {options.script}")
    try:
        simcuda.install(options.count)
    except simcuda.SimulatorError as error:
        parser.exit(_CANNOT_START, f"{error}\n")
    if options.reuse:
        simcuda.set_address_reuse(options.reuse)
    sys.argv = [str(options.script), *options.arguments]
    if not sys.flags.safe_path:
        sys.path[0] = str(options.script.resolve().parent)
    if options.races:
        _run_and_report(str(options.script))
    else:
        runpy.run_path(str(options.script), run_name="__main__")


def _run_and_report(script: str) -> None:
    simcuda.track_races()
    status: str | int | None = None
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as request:
        status = request.code
    finally:
        races = simcuda.take_races()
        print(_races.report(races), file=sys.stderr)
    # A message is printed, and gives 1 as well.
    sys.exit(1 if races and not isinstance(status, str) else status)


if __name__ == "__main__":
    main()
