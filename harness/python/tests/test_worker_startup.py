"""What an adapter declares, and the one message that a broken one gets."""

import subprocess
import sys

import pytest
from offcheck.wire import Broken
from offcheck.worker.declaration import declare
from offcheck.worker.loading import load_adapter
from offcheck.worker.machine import Machine
from wire_client import Worker, X, linear, scaling

SMALLEST = """\
from offcheck import Adapter

class Mine(Adapter):
    claims = ["map-valid.covers"]

    def infer_map(self, model):
        return {"": "cpu"}
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write(source):
        path = tmp_path / "adapter.py"
        path.write_text(source)
        return str(path)

    return write


def test_an_adapter_with_one_operation_works_on_the_cpu(write):
    with Worker(write(SMALLEST), "cpu") as worker:
        hello = worker.greeting["hello"]
        assert (hello["operations"], hello["accelerators"]) == (["build", "forward", "infer-map"], 0)
        assert worker.start(linear(scaling(1)))["memory"] is None
        assert worker.do("infer-map")["answer"] == {"map": {"": "cpu"}}
        assert worker.output() == X
    assert (worker.process.returncode, worker.unread) == (0, b"")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("model):", "model)", r"adapter.py:6: SyntaxError"),
        (
            "from offcheck",
            "import no_such_library\nfrom offcheck",
            r"adapter.py:1: .* needs `no_such_library`",
        ),
        ("from offcheck", "raise SystemExit(1)\nfrom offcheck", r"adapter.py:1: .* SystemExit"),
        ("(Adapter)", "", r"adapter.py defines no subclass"),
        ("class Mine", "class Other(Adapter): ...\nclass Mine", r"several adapters \(Mine, Other\)"),
        ("infer_map", "infer", r"adapter.py:3: .* no operation"),
        ("infer_map", "infer_mapp", r"adapter.py:6: .* did you mean `infer_map`"),
        ("infer_map(self, model", "offload(self, a, b, c, d, e", r"adapter.py:6: .* method `stored`"),
        ("self, model", "self", r"adapter.py:6: .* `def infer_map\(self, model\)`"),
        ("infer_map(self, model", "commit(self, model, a, b", r"adapter.py:6: .* define `checkout`"),
        ("covers", "cover", r"adapter.py:4: .* did you mean 'map-valid.covers'"),
        ('["map-valid.covers"]', '"map-valid"', r"adapter.py:4: `claims` must be a list"),
        ('["map-valid.covers"]', "[]", r"adapter.py:3: .* claims nothing"),
        ("    claims", '    accepts = ["disc"]\n    claims', r"adapter.py:4: .* not a feature"),
        ("    claims", '    accepts = ["kill"]\n    claims', r"adapter.py:4: .* `reopen`"),
    ],
)
def test_a_broken_adapter_is_explained(write, old, new, expected):
    with pytest.raises(Broken, match=expected):
        declare(load_adapter(write(SMALLEST.replace(old, new))), Machine())


def test_operations_on_top_of_a_built_in_adapter_count_as_added(write):
    source = """\
from offcheck.adapters.accelerate import Accelerate

class Surgery(Accelerate):
    save = None

    def update(self, model, tensor, value):
        model.get_parameter(tensor).data.copy_(value)
"""
    declaration = declare(load_adapter(write(source)), Machine())
    assert (declaration["name"], declaration["added"]) == ("accelerate", ["update"])
    assert "save" not in declaration["operations"]
    assert "out-of-memory" not in declaration["accepts"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"protocol": 99}, "speaks protocol 99"),
        ({"devices": "cuda", "env": {"CUDA_VISIBLE_DEVICES": ""}}, "needs a GPU"),
        ({"devices": "cpu"}, "neither a file nor a built-in adapter"),
    ],
)
def test_a_failed_start_is_one_reply(arguments, expected):
    with Worker("acelerate", **arguments) as worker:
        assert expected in worker.greeting["error"]["message"]
    assert (worker.process.returncode, worker.unread) == (1, b"")


def test_missing_torch_is_explained(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('no torch here')")
    with Worker("accelerate", "cpu", env={"PYTHONPATH": str(tmp_path)}) as worker:
        assert "cannot import torch" in worker.greeting["error"]["message"]


def test_the_public_api_does_not_import_torch():
    code = "import sys, offcheck.simcuda; from offcheck import Adapter; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
