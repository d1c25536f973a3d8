"""A user's tests, which pytest runs from this folder."""

import pytest
from offcheck.testing import OffcheckError, check

OPTIONS = {"devices": "cpu", "seed": 1, "cases": 60, "jobs": 1, "no_scripts": True, "known": None}


def test_a_clean_run_returns_its_report():
    assert check("adapter.py", **OPTIONS)["invariants"]["same-output"]["status"] == "held"


def test_a_violation_fails(monkeypatch, tmp_path):
    monkeypatch.setenv("FROZEN_BUG", "1")
    with pytest.raises(AssertionError, match=r"clean-removal\.plain"):
        check("adapter.py", out=tmp_path, fail_fast=True, **OPTIONS)


def test_bad_usage_is_no_verdict(tmp_path):
    with pytest.raises(OffcheckError):
        check("missing.py", out=tmp_path)
