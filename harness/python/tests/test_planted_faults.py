import ast
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[3] / "ci"))
from power.planted.bench import totals
from power.planted.pool import faults_in

SOURCE = """\
def place(module, größe):
    "Places it."
    local = 1
    if größe and local:
        module.größe = (
            local
        )
    if verbose:
        module.report()
    else:
        module.move()
        module.move()
    logger.info("done")
"""


def faults(source):
    return list(faults_in("lib.py", "place", ast.parse(source).body[0]))


def test_each_fault_changes_one_thing_that_has_an_effect():
    found = faults(SOURCE)
    assert [(it.old, it.new) for it in found] == [
        ("größe and local", "False"),
        ("größe and local", "(größe)"),
        ("module.größe = local", "pass"),
        *[("module.move()", "pass")] * 2,
    ]
    planted = [it.planted_in(SOURCE.encode()).decode() for it in found]
    assert planted[0] == SOURCE.replace("größe and local", "False")
    assert planted[2] == SOURCE.replace("module.größe = (\n            local\n        )", "pass")
    assert len({it.id for it in found}) == len(set(planted)) == 5


def test_a_fault_keeps_its_half_when_its_line_moves():
    assert [it.id for it in faults("\n\n" + SOURCE)] == [it.id for it in faults(SOURCE)]


def test_only_exit_1_is_a_catch():
    ours = {"status": 1, "seconds": 9, "searched": 2}
    results = [
        {**ours, "test": "t"},
        {**ours, "test": None},
        {**ours, "test": None},
        {"status": 3, "test": "t"},
    ]
    counts, ratios, _ = totals(results)
    assert counts == "both 1, only ours 2, only theirs 1, neither 0"
    assert ratios == "We catch 50% of theirs, and 1.50 times as many."
