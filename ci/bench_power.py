"""Measures how many of the corpora's bugs, of the mutants, or of random faults a search finds unaided."""

import argparse
import random
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from power import causes, corpus, mutants, releases
from power.command import ROOT, BenchError, Offcheck
from power.planted import bench as planted
from power.planted.pool import HALVES


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError("expected a whole number above 0")
    return int(text)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="ci/bench-power", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", default=[], metavar="NAME", help="bugs, libraries, releases, mutants or faults")
    add("--as-of", metavar="COMMIT", help="only the bugs that the corpora had then")
    add("--seconds", type=_positive, metavar="N", help="search time per release [120], or else [60]")
    add("--jobs", type=_positive, default=2, metavar="N", help="workers per release or fault [2]")
    add("--parallel", type=_positive, default=1, metavar="N", help="releases, mutants or faults at once [1]")
    add("--seed", type=int, metavar="N", help="the seed, or for mutants the first of them [random]")
    add("--regressions", action="store_true", help="search each fixed bug against its good release")
    add("--mutants", action="store_true", help="search the mutants instead of the releases")
    add("--planted", choices=HALVES, help="plant this half of the random faults, and run their tests too")
    add("--faults", type=_positive, default=100, metavar="N", help="faults per library [100]")
    add("--causes", action="store_true", help="count the findings that each known cause gets")
    add("--seeds", type=_positive, default=30, metavar="N", help="seeds per mutant [30]")
    add("--offcheck", type=Path, default=ROOT / "ci/offcheck", metavar="PATH", help="[ci/offcheck]")
    add("--mutant-program", type=Path, metavar="PATH", help="a built offcheck-mutant [build it]")
    add("--out", type=Path, metavar="DIR", help="keep every report and finding here")
    return parser.parse_args()


def main() -> int:
    arguments = _arguments()
    seed = random.randrange(2**32) if arguments.seed is None else arguments.seed
    print(f"seed {seed}", flush=True)
    with TemporaryDirectory(prefix="offcheck-power-") as scratch:
        offcheck = Offcheck(arguments.offcheck.absolute(), (arguments.out or Path(scratch)).absolute())
        try:
            if arguments.mutants or arguments.causes:
                program = (arguments.mutant_program or mutants.build()).absolute()
                names = mutants.listed(program, arguments.only)
                if arguments.causes:
                    causes.bench(offcheck, program, names, seed, arguments.parallel)
                else:
                    mutants.bench(
                        offcheck, program, names, range(seed, seed + arguments.seeds), arguments.parallel
                    )
            elif arguments.planted:
                sample = planted.Sample(arguments.planted, arguments.faults, arguments.only)
                effort = releases.Effort(arguments.seconds or 60, arguments.jobs, seed)
                planted.bench(offcheck, sample, effort, arguments.parallel)
            else:
                effort = releases.Effort(
                    arguments.seconds or (60 if arguments.regressions else 120), arguments.jobs, seed
                )
                releases.bench(
                    offcheck,
                    corpus.bugs(arguments.only, arguments.as_of),
                    effort,
                    arguments.parallel,
                    arguments.regressions,
                )
        except (BenchError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            return 3
        except KeyboardInterrupt:
            return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
