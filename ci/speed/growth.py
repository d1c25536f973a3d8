"""How cost grows with the size of a model, and with the length of a run."""

from statistics import median

from speed.measure import Meter, row

_SMALL, _LARGE = 1_000, 10_000
_LAYERS_PER_BLOCK = 9
_REPEATS = 5
_MINUTES = 10


def with_size(meter: Meter) -> None:
    folder = meter.folder("sizes")
    costs: dict[int, list[tuple[float, float]]] = {size: [] for size in (20, _SMALL, _LARGE)}
    for size in costs:
        (folder / f"{size}.toml").write_text(_case(size))
    # They take turns, so that noise hits all alike.
    for size in [*costs] * _REPEATS:
        cost = meter.offcheck(
            "replay", "reference", folder / f"{size}.toml", "--devices=cpu", watch_memory=True
        )
        costs[size].append((cost.cpu_seconds, max(mib for _, mib in cost.memory)))
    for column, (what, unit) in enumerate([("CPU time", "s"), ("peak anonymous memory", "MiB")]):
        idle, small, large = (median(run[column] for run in runs) for runs in costs.values())
        row(f"engine and reference, {what}: {_LARGE:,} / {_SMALL:,}", large - idle, small - idle, unit)


def _case(modules: int) -> str:
    """Blocks of layers with a tie in each, every other one on disk, through a model's whole life."""
    blocks = [f"b{index}" for index in range(modules // (_LAYERS_PER_BLOCK + 1))]
    layers = [f'{{ path = "{at}.l{n}", kind = "linear" }}' for at in blocks for n in range(_LAYERS_PER_BLOCK)]
    ties = [f'["{at}.l0.weight", "{at}.l1.weight"]' for at in blocks]
    targets = ", ".join(f'{at} = "{("disk", "cpu")[index % 2]}"' for index, at in enumerate(blocks))
    steps = [
        f'op = "plan", budgets = {{ cpu = {100 * modules} }}',
        f'op = "dispatch", map = {{ {targets} }}',
        'op = "forward"',
        *(f'op = "{op}", tensor = "b0.l0.weight"' for op in ("checkout", "commit", "rollback")),
        *(f'op = "{op}"' for op in ("infer-map", "save", "remove", "forward")),
    ]
    lists = {"modules": layers, "ties": ties, "steps": [f"{{ {step} }}" for step in steps]}
    return "format = 1\n" + "".join(f"{key} = [{', '.join(items)}]\n" for key, items in lists.items())


def with_time(meter: Meter) -> None:
    cost = meter.offcheck(
        "run", "reference", f"--time={60 * _MINUTES}", "--jobs=1", "--seed=1", watch_memory=True
    )

    def during(minute: int) -> float:
        return median(mib for seconds, mib in cost.memory if seconds // 60 == minute - 1)

    faults = cost.report["faults"]
    print(
        f"The reference on simulated devices held every invariant over {cost.report['cases']} cases, "
        f"with {sum(faults.values())} fired faults, {faults.get('kill', 0)} of them kills."
    )
    row(
        f"anonymous memory of the whole run: minute {_MINUTES} / minute 2", during(_MINUTES), during(2), "MiB"
    )
