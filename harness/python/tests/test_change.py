import json
import runpy
import sys

import pytest
from offcheck import Adapter
from offcheck.models import specimen
from offcheck.worker.change.compare import between
from offcheck.worker.change.watch import ChangeWatch

OLD = '''\
import os
LIMIT = 1

class Store:
    def read(self, key, strict=False):
        """Reads."""
        if key:
            self.check(key)
            self.note(key)
        try:
            return self.values[key]
        except KeyError:
            return None

    def check(self, key):
        pass
'''


def changed(new):
    statements, outside = between(OLD.encode(), new.encode())
    return [(it["function"], it["text"]) for it in statements if it["changed"]], outside


@pytest.mark.parametrize(
    ("old", "new", "lines"),
    [
        ("Reads.", "Reads a value.", []),
        ("self.note(key)", "self.note(\n                key,  # why\n            )", []),
        ("\n", "\r\n", []),
        ("import os", "import sys", []),
        ("if key:", "if key and strict:", ["if key and strict:"]),
        ("            self.note(key)", "        self.note(key)", ["self.note(key)"]),
        ("            self.note(key)\n", "", ["self.check(key)"]),
        ("            self.check(key)\n", "", ["self.note(key)"]),
        ("KeyError", "LookupError", ["except LookupError:"]),
        ("strict=False", "strict=True", ["if key:"]),
    ],
)
def test_only_what_changes_the_meaning_of_a_function_counts(old, new, lines):
    assert changed(OLD.replace(old, new)) == ([("Store.read", line) for line in lines], 0)


@pytest.mark.parametrize(
    ("old", "new", "lines", "not_followed"),
    [
        ("if x:\n  a()\n else:\n  b()", "if x:\n  a()", [], 1),
        ("if x:\n  a()\n else:\n  b()\n  c()", "if x:\n  a()\n else:\n  c()", ["c()"], 0),
        ("if x:\n  raise E\n g()", "if x:\n  raise E", ["if x:"], 0),
        ("if x: return 1", "if x: return 2", [], 1),
        ("if x: return 1", "if y: return 1", ["if y: return 1"], 0),
        ("g()", "'Nothing.'", [], 1),
        ("g()\ndef override(): pass", "g()", [], 1),
        ("g()\nfrom a import g", "g()\nfrom b import g", [], 1),
        (
            "g()\ntry: pass\nexcept E:\n def h(): a()",
            "g()\ntry: pass\nexcept E:\n def h(): b()",
            ["def h(): b()"],
            0,
        ),
    ],
)
def test_a_change_is_followed_only_by_a_line_that_stands_for_it(old, new, lines, not_followed):
    statements, count = between(*(f"def f():\n {body}".encode() for body in (old, new)))
    assert ([it["text"] for it in statements if it["changed"]], count) == (lines, not_followed)


def test_a_new_function_is_all_changed_and_a_constant_is_only_counted():
    new = OLD.replace("LIMIT = 1", "LIMIT = 2") + "\ndef fresh():\n    x = 1\n    return x\n"
    assert changed(new) == ([("fresh", "x = 1"), ("fresh", "return x")], 1)
    assert between(OLD.encode(), b"def (") is None


def test_the_watch_notes_what_runs_and_leaves_another_tracer_its_lines(tmp_path):
    new = OLD.replace("return None", "return 0")
    (file := tmp_path / "lib.py").write_text(new)
    statements = [{"path": str(file), **it} for it in between(OLD.encode(), new.encode())[0]]
    (tmp_path / "statements").write_text(json.dumps({"statements": statements, "functions": []}))
    store, watch, others = runpy.run_path(str(file))["Store"](), ChangeWatch(Adapter()), set()
    store.values = {}

    def other(frame, _event, _argument):
        if frame.f_code.co_filename == str(file):
            others.add(frame.f_lineno)
        return other

    watch.start(str(tmp_path / "statements"))
    sys.settrace(other)
    try:
        with watch.tracing():
            store.read("")
    finally:
        sys.settrace(None)
    ran = [statements[number] for number in watch.stop()["ran"]]
    assert [it["text"] for it in ran] == [
        "if key:",
        "try:",
        "return self.values[key]",
        "except KeyError:",
        "return 0",
    ]
    assert others >= {it["line"] for it in ran}


@pytest.mark.parametrize(
    ("library", "file", "first"),
    [
        ("transformers", "transformers/models/rwkv/modeling_rwkv.py", ["rwkv"]),
        ("transformers", "transformers/models/xlm_roberta/modeling_xlm_roberta.py", ["xlm-roberta"]),
        ("diffusers", "diffusers/models/transformers/transformer_sd3.py", ["SD3Transformer2DModel"]),
    ],
)
def test_the_types_whose_source_changed_come_first(library, file, first):
    usual = specimen.types_of(library, [])
    assert specimen.types_of(library, [file]) == first + [name for name in usual if name not in first]
