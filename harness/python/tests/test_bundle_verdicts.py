"""What the CUDA bundle counts as a difference. Only a machine with a GPU runs this code for real."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

BUNDLE = Path(__file__).parents[3] / "ci" / "bundle"
verdicts = runpy.run_path(str(BUNDLE / "verdicts.py"))
differences = verdicts["differences"]


def report(*findings, digest="1", host="held"):
    violated = {finding["clause"] for finding in findings}
    clauses = {"same-output.values": "violated" if violated else "held", "bounded-memory.host": host}
    statuses = {clause: {"status": status} for clause, status in clauses.items()}
    return {
        "cases_digest": digest,
        "clauses": statuses,
        "findings": list(findings),
    }


def finding(cause, known=True, needs=()):
    return {"clause": "same-output.values", "cause": cause, "known": known, "needs": list(needs)}


def test_other_cases_are_a_difference():
    assert differences(report(), report(digest="2")) == ["the two sides did not run the same cases"]


def test_a_finding_on_one_side_is_a_difference():
    assert differences(report(finding("x", known=False)), report()) == [
        "same-output.values: violated on real devices, held on simulated ones",
        "only on real devices: same-output.values (new)",
    ]
    assert differences(report(finding("x")), report(finding("x"), finding("y"))) == [
        "only on simulated devices: same-output.values (y)"
    ]


def test_what_only_the_simulator_controls_is_no_difference():
    lucky = finding("x", needs=["address-reuse"])
    assert differences(report(host="not-exercised"), report(lucky)) == []


def test_both_sides_get_what_both_can_do():
    real = {"accelerators": 1, "accepts": ["kill"], "rejects": ["disk"], "options": [{"name": "a"}]}
    with_streams = real | {"options": [{"name": "a"}, {"name": "b", "for_streams": True}]}
    simulated = {"accelerators": 2, "accepts": ["kill", "out-of-memory"], "rejects": []}
    assert verdicts["common_declaration"]([with_streams, simulated]) == real


def test_a_cell_of_a_real_model_that_differs_or_is_missing_is_a_difference():
    real = {"accelerators": 2, "models": {"llama": {"layouts": {"disk": "held", "cuda": "wrong"}}}}
    simulated = {
        "accelerators": 2,
        "models": {"llama": {"layouts": {"disk": "held", "cuda": "held", "cpu": "held"}}},
    }
    assert verdicts["model_differences"](real, simulated) == [
        "llama, cpu: not run on real devices, held on simulated ones",
        "llama, cuda: wrong on real devices, held on simulated ones",
    ]


def test_with_fewer_gpus_only_the_layouts_that_both_sides_have_are_compared():
    real = {"accelerators": 1, "models": {"llama": {"layouts": {"cuda": "wrong", "random": "held"}}}}
    layouts = {"cuda": "held", "random": "raises", "two": "held"}
    simulated = {"accelerators": 2, "models": {"llama": {"layouts": layouts}}}
    assert verdicts["model_differences"](real, simulated) == [
        "llama, cuda: wrong on real devices, held on simulated ones"
    ]


def test_only_the_chosen_streams_are_delayed(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, torch\n"
        "from delay import Delay\n"
        "torch.cuda._sleep = lambda _: print(torch.cuda.current_stream() == side)\n"
        "side = torch.cuda.Stream()\n"
        "for chosen in (True, False):\n"
        "    with Delay(side=chosen):\n"
        "        x = torch.ones(1, device='cuda')\n"
        "        with torch.cuda.stream(side):\n"
        "            x.add_(1).add_(1)\n"
    )
    shutil.copy(BUNDLE / "delay.py", tmp_path)
    ended = subprocess.run([sys.executable, "-m", "offcheck.simcuda", script], capture_output=True, text=True)
    assert ended.stdout.split() == ["True", "True", "False"], ended.stderr
