import sys

import pytest
import torch
from offcheck.importing import BadInput, maps, sources, tree
from torch import nn


@pytest.mark.parametrize(
    "text",
    [
        '{"a": 0, "b.c": "disk", "": "cpu"}',
        " {'a': 'cuda:0', 'b.c': 'DISK',\n '': 'cpu'}\n",
        "OrderedDict([('a', '0'), ('b.c', 'disk'), ('', 'cpu')])",
        "OrderedDict({'a': device(type='cuda', index=0), 'b.c': 'disk', '': torch.device('cpu')})",
        'device_map = {\r\n  "a": 0,  # first\r\n  "b.c": "disk",\r\n  "": "cpu",\r\n}\r\n',
        'device_map={"a": 0, "b.c": "disk", "": "cpu"},',
        '// mine\n{"a": 0, /* it\'s\n big */ "b.c": "disk", "": "cpu"} // the rest',
        '```python\n{"a": 0, "b.c": "disk", "": "cpu", "a": "cuda"}\n```',
        '{"device_map": {"a": 0, "b.c": "disk", "": "cpu"}}',
        "{\u201ca\u201d:\u00a00, \u2018b.c\u2019: 'disk', '': 'cpu'}",
        "---\na: cuda:0  # it's first\n\nb.c: disk\n'': \"cpu\"\n",
        "device_map:\n  a: 0\n  b.c: disk\n  '': cpu",
        'a = 0\n"b.c" = "disk"\n"" = "cpu"',
    ],
)
def test_a_map_reads_the_same_however_it_is_written(text, tmp_path):
    assert maps.read(text) == {"a": "cuda:0", "b.c": "disk", "": "cpu"}
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be"):
        (tmp_path / "map").write_bytes(text.encode(encoding))
        assert maps.read(str(tmp_path / "map")) == maps.read(text)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", " has no entries"),
        (b"{'a': 0} # caf\xe9", " is not text in UTF-8"),
        (b"/* two\nlines */ {'a': 0,\n'b': 'gpu'}", ", line 3: it sends `b` to `gpu`"),
        (b"{'a': 0,\n'a': 'cpu'}", ", line 2: it sends `a` to both 0 and cpu"),
        (b"\n{'a': 0,\n'b': 1", ", line 2: '{' was never closed"),
        (b"{a.b: 0}", ", line 1: the name `a.b` needs quotes"),
        (b"{'a': 0}\n{'a': 1}", ", line 2: something follows the map"),
        (b"{'a': {'b': 0}}", ", line 1: `a` holds another map"),
        (b"a: 0\nb:\n  c: 0", ", line 2: `b` has no device"),
        (b"a: 0\nb disk", ", line 2: `b disk` is not an entry"),
    ],
)
def test_what_is_wrong_with_a_file_is_named(content, problem, tmp_path):
    (tmp_path / "map").write_bytes(content)
    with pytest.raises(BadInput) as caught:
        maps.read(str(tmp_path / "map"))
    assert str(caught.value).startswith(f"--map {tmp_path / 'map'}{problem}")


@pytest.mark.parametrize(
    "text", ["", "gone.json", "{}", "{'a': 'mps'}", "{'a': -1}", "{0: 0}", "{'a': x}", "[1]"]
)
def test_what_is_no_map_is_refused(text):
    with pytest.raises(BadInput, match="--map"):
        maps.read(text)


def test_many_accelerators_are_dealt_over_two():
    assert list(maps.read("{'a': 1, 'b': 4, 'c': 7}").values()) == ["cuda:0", "cuda:1", "cuda:0"]


def test_an_unknown_key_gets_a_suggestion():
    with pytest.raises(BadInput, match="did you mean `lm_head`"):
        maps.check_names(["lmhead"], ["", "lm_head"])


def test_a_layer_of_another_dtype_becomes_a_block_that_keeps_it():
    case = tree.describe(
        nn.Sequential(nn.Linear(3, 99).half(), nn.Linear(9, 9).half(), nn.Linear(3, 99, False))
    )
    assert case["dtype"] == "f16"
    assert case["modules"][-2:] == [
        {"path": "1", "kind": "linear", "bias": True},
        {"path": "2", "class": "Linear"},
    ]
    assert case["tensors"] == [
        {"path": "2.weight", "role": "parameter", "shape": [8, 3], "dtype": "f32"},
        {"path": "2.bias", "role": "parameter", "none": True},
    ]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_parameters_of_one_tensor_are_tied_and_its_parts_are_not(device):
    whole = torch.zeros(4, device=device)
    model = nn.ParameterList(
        [nn.Parameter(part) for part in (whole, whole[:2], whole[2:], whole, whole.clone())]
    )
    assert tree.describe(model)["ties"] == [["0", "3"]]


def test_a_function_that_needs_values_is_called_again_with_real_tensors(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    code = "import torch\ndef lazy(): return torch.nn.Linear(2, 2)\n"
    (tmp_path / "m.py").write_text(
        code + "def eager(): return torch.nn.Linear(2, int(torch.ones(3).sum()))\n"
    )
    assert sources.build(f"{tmp_path}/m.py:lazy").weight.is_meta
    assert sources.build(f"{tmp_path}/m.py:eager").out_features == 3


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("model.py", "name the function"),
        ("gone.py:f", "FileNotFoundError"),
        ("os:nothing", "no function `nothing`"),
        ("os:getcwd", "returned str"),
    ],
)
def test_a_wrong_source_says_what_is_wrong(source, problem, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    with pytest.raises(BadInput, match=problem):
        sources.build(source)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_folder_needs_only_its_configuration(tmp_path, encoding):
    config = '{"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_layer": 1, "dtype": "bfloat16"}'
    (tmp_path / "config.json").write_text(config, encoding=encoding)
    model = sources.build(str(tmp_path))
    case = tree.describe(model)
    assert all(parameter.is_meta for parameter in model.parameters())
    assert (case["dtype"], case["ties"]) == ("bf16", [["transformer.wte.weight", "lm_head.weight"]])


def test_a_lazy_module_is_refused_by_name():
    with pytest.raises(BadInput, match=r"`0\.weight` is lazy"):
        tree.describe(nn.Sequential(nn.LazyLinear(2)))
