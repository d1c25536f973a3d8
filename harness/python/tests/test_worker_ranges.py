"""The releases that an adapter can drive, as they are read from its source."""

import re
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from offcheck.wire import Broken
from offcheck.worker.loading import BUILT_IN
from offcheck.worker.ranges import describe


@pytest.fixture
def ranges_of(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def ranges_of(source):
        (tmp_path / "adapter.py").write_text(source)
        return {each["library"]: each["range"] for each in describe(str(tmp_path / "adapter.py"))}

    return ranges_of


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_adapter_has_the_documented_range_and_finds_its_release(name):
    page = Path(__file__).parents[3].joinpath("docs/reference/adapter-api.md").read_text()
    oldest = re.search(rf"^\| {name} \| ([\d.]*\d)", page, re.MULTILINE)[1]
    # pip knows it by another name, and it is installed only into the cache.
    library, found = ("llmcompressor", None) if name == "llm-compressor" else (name, version(name))
    assert {"library": library, "range": f">={oldest}", "found": found} in describe(name)


def test_ranges_are_inherited_unless_they_are_stated(ranges_of):
    subclass = "from offcheck.adapters.peft import Peft\n"
    inherited = ranges_of(subclass)
    assert inherited.keys() == {"peft", "transformers"}
    assert ranges_of(subclass + "SUPPORTED_RELEASES: dict = {'peft': '*'}") == inherited | {"peft": "*"}
    assert ranges_of("from offcheck.adapters.accelerate_store import stored_by_hook") == {}


def test_a_range_that_is_computed_is_explained(ranges_of):
    with pytest.raises(Broken, match=r"adapter.py:2: .* write it out"):
        ranges_of("\nSUPPORTED_RELEASES = dict(mylib='>=1')")
