"""How soon a user sees a reduced finding."""

from statistics import median

from power.command import BenchError

from speed.measure import Meter

_SEEDS = (1, 2, 3)
_SECONDS = 10


def bench(meter: Meter) -> None:
    firsts: list[float] = []
    reductions: dict[tuple[int, str], float] = {}
    for seed in _SEEDS:
        search = ("run", "accelerate", "--no-known", f"--time={_SECONDS}", f"--seed={seed}")
        firsts.append(meter.offcheck(*search, "--fail-fast", statuses=(1,)).seconds)
        cost = meter.offcheck(*search, statuses=(1,))
        reduced = (finding for finding in cost.report["findings"] if finding["reduced"])
        reductions |= {(seed, finding["cause"]): finding["reduce_seconds"] for finding in reduced}
    if not reductions:
        raise BenchError("a run of accelerate with --no-known printed no reduced finding")
    times = ", ".join(f"{seconds:.1f}" for seconds in firsts)
    print(f"accelerate --no-known on simulated devices, from the command to its first finding: {times} s")
    middle, worst = median(reductions.values()), max(reductions.values())
    print(f"{len(reductions)} reductions: a median of {middle:.2f} s, and at worst {worst:.2f} s")
