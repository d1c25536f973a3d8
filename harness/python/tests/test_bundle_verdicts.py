"""What the CUDA bundle counts as a difference. Only a machine with a GPU runs this code for real."""

import runpy
from pathlib import Path

verdicts = runpy.run_path(str(Path(__file__).parents[3] / "ci" / "bundle" / "verdicts.py"))
differences = verdicts["differences"]


def report(*findings, digest="1", host="held"):
    violated = {finding["clause"] for finding in findings}
    clauses = {"same-output.values": "violated" if violated else "held", "bounded-memory.host": host}
    statuses = {clause: {"status": status} for clause, status in clauses.items()}
    return {"cases_digest": digest, "clauses": statuses, "findings": list(findings)}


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
    real = {"accelerators": 1, "accepts": ["kill"], "rejects": ["disk"]}
    simulated = {"accelerators": 2, "accepts": ["kill", "out-of-memory"], "rejects": []}
    assert verdicts["common_declaration"]([real, simulated]) == real
