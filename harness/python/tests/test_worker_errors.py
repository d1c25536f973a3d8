"""Whose fault each failure is said to be, and how the worker carries on."""

import pytest
from wire_client import X, linear, scaling, value


@pytest.fixture
def mischief(toy):
    toy.start(linear(scaling(1)))
    return lambda name: toy.send("usable-device", module=name)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("library", {"error": "RuntimeError", "origin": "nn.modules.module.Module.load_state_dict"}),
        ("kernel", {"error": "RuntimeError", "origin": None, "refusal": None}),
        ("no-data", {"error": "NotImplementedError"}),
        ("typed", {"error": "Stale", "refusal": "superseded"}),
        ("surrogate", {"error": "OSError", "message": "?"}),
        ("meta", {"error": "UnusableResult"}),
        ("declined", {"is": "declined", "reason": "no promise"}),
    ],
)
def test_the_librarys_errors_are_outcomes(mischief, name, expected):
    assert mischief(name)["acted"]["status"].items() >= expected.items()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("typo", "wieght"),
        ("bad-call", "missing 1 required"),
        ("bad-refusal", "'too-big' is not a refusal"),
        ("wrong-type", "`usable_device` must return a device, not [0]"),
        ("stub", "NotImplementedError"),
        ("bad-stored", "`Stored` takes functions"),
        ("unknown", "KeyError"),
    ],
)
def test_the_adapters_mistakes_are_errors_with_a_place(toy, mischief, name, expected):
    message = mischief(name)["error"]["message"]
    assert expected in message
    assert "toy_adapter.py:" in message
    assert toy.output() == X


def test_the_library_can_neither_write_nor_read_the_wire(mischief):
    assert mischief("noise")["acted"]["answer"] == {"device": "cpu"}


@pytest.mark.parametrize(("name", "how"), [("abort", "signal: 9 (SIGKILL)"), ("exit", "exit status: 3")])
def test_a_fresh_fork_follows_a_death(toy, mischief, name, how):
    assert mischief(name) == {"died": {"how": how}}
    assert toy.ask("look", values=False) == {"looked": []}


def test_refresh_goes_on_in_another_process(toy, mischief):
    before = mischief("pid")["acted"]["status"]["message"]
    assert toy.ask("refresh") == {"ready": {}}
    toy.start(linear(scaling(1)))
    assert mischief("pid")["acted"]["status"]["message"] != before


def test_requests_out_of_place_are_errors(toy, mischief):
    assert "does not offer `save`" in toy.send("save")["error"]["message"]
    assert "never built" in toy.send("remove", model=1)["error"]["message"]
    assert "already said" in toy.ask("hello", protocol=1, devices="sim")["error"]["message"]
    assert "not a request" in toy.ask("dance")["error"]["message"]


def test_a_store_that_does_not_open_says_why(toy, tmp_path):
    assert toy.ask("reopen", folder=str(tmp_path))["reopened"]["Err"].startswith("FileNotFoundError")
    (tmp_path / "store").write_text("[1.5]")
    assert toy.ask("reopen", folder=str(tmp_path)) == {"reopened": {"Ok": {"a.weight": value([1.5])}}}


def test_lines_are_noted_only_while_asked_for(toy, mischief):
    mischief("typed")
    assert toy.ask("trace", on=True) == {"traced": []}
    mischief("library")
    lines = toy.ask("trace", on=False)["traced"]
    places = [(line["file"], line["function"]) for line in lines]
    assert ("torch/nn/modules/module.py", "Module.load_state_dict") in places
    assert ("toy_adapter.py", "throw") not in places
    assert lines[places.index(("toy_adapter.py", "Toy.usable_device"))]["text"] == "return MISCHIEF[module]()"
    assert not any("offcheck" in file for file, _ in places)
    mischief("typed")
    assert toy.ask("trace", on=False) == {"traced": []}
