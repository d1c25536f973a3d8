"""Measures speed and memory, each figure beside its baseline. Keep the machine idle meanwhile."""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from power.command import BenchError
from speed import findings, first_verdict, gpt2, growth, throughput
from speed.measure import Meter

PARTS: dict[str, Callable[[Meter], None]] = {
    "throughput": throughput.against_baseline,
    "jobs": throughput.two_jobs,
    "findings": findings.bench,
    "gpt2": gpt2.bench,
    "size": growth.with_size,
    "endurance": growth.with_time,
    "set-up": first_verdict.bench,
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="ci/bench", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=list(PARTS), help="the parts to run [all]"
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="keep every report here")
    arguments = parser.parse_args()
    with TemporaryDirectory(prefix="offcheck-bench-") as scratch:
        try:
            meter = Meter((arguments.out or Path(scratch)).absolute())
            for name in arguments.only:
                print(f"\n{name}", flush=True)
                PARTS[name](meter)
        except (BenchError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 3
        except KeyboardInterrupt:
            return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
