"""The pytest entry point, with a stand-in for the command. `adapters.rs` runs it with the real one."""

import subprocess
import sys
from pathlib import Path

import pytest
from offcheck.testing import OffcheckError, check

COMMAND = """\
import json, pathlib, sys
out = next(word.removeprefix("--out=") for word in sys.argv if word.startswith("--out="))
pathlib.Path(out, "report.json").write_text(json.dumps({"arguments": sys.argv[1:], "out": out}))
print("what the command said")
sys.exit(int(sys.argv[-1]))
"""


@pytest.fixture(autouse=True)
def command(tmp_path, monkeypatch):
    """It exits with the number that it is given for a backend."""
    file = tmp_path / "offcheck"
    file.write_text(f"#!{sys.executable}\n{COMMAND}")
    file.chmod(0o755)
    monkeypatch.setenv("OFFCHECK_COMMAND", str(file))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


def test_options_become_flags_and_a_clean_run_leaves_nothing():
    report = check("0", seed=0, no_known=True, fail_fast=False, time=None)
    flags = [f"--python={sys.executable}", "--seed=0", "--no-known", f"--out={report['out']}"]
    assert report["arguments"] == ["run", *flags, "--", "0"]
    assert not Path(report["out"]).exists()


def test_a_given_folder_is_kept(tmp_path):
    assert check("0", out=tmp_path)["out"] == str(tmp_path)
    assert (tmp_path / "report.json").exists()


def test_violations_fail_the_test_with_their_text():
    with pytest.raises(AssertionError, match="what the command said"):
        check("1")


@pytest.mark.parametrize("status", ["2", "3"])
def test_no_verdict_is_an_error(status):
    with pytest.raises(OffcheckError, match=f"(?s)status {status}.*what the command said"):
        check(status)


def test_a_missing_command_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setenv("OFFCHECK_COMMAND", str(tmp_path / "absent"))
    with pytest.raises(OffcheckError, match="not installed"):
        check("0")


def test_importing_it_leaves_torch_alone():
    code = "import sys, offcheck.testing; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
