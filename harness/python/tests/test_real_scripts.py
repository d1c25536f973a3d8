"""The parts of the writer that make a real model's script short."""

import sys
from fnmatch import fnmatch

import pytest
import torch
from offcheck.contract import Checkpoint
from offcheck.scripts.real import cuts, saved, tidy
from offcheck.scripts.real.drafts import Draft
from offcheck.scripts.real.literals import by_prefix
from offcheck.scripts.real.trial import Trial
from offcheck.scripts.run import Ending
from offcheck.scripts.wrapping import WIDTH, wrapped
from safetensors.torch import load_file, save_file

SAVING = ["original = Net()", "checkpoint = tempfile.mkdtemp()", "original.save_pretrained(checkpoint)"]


def test_a_checkpoint_goes_only_if_it_serves_for_plain_models_alone():
    plain = [*SAVING, "model = Net.from_pretrained(checkpoint)", "model()"]
    assert tidy.tidied(tidy.unsaved(plain)) == ["model = Net()", "model()"]
    assert tidy.unsaved([*SAVING, "model = Net.from_pretrained(checkpoint, device_map='auto')"]) is None


def test_random_tensors_are_named_once_only_if_both_models_get_the_same():
    def loads(side, seed):
        return [f"generator = seeded({seed})", f"{side}.load({{'a': randn(2, generator=generator)}})"]

    once = ["weights = {'a': randn(2)}", "reference.load(weights)", "model.load(weights)"]
    assert tidy.named_once(loads("reference", 1) + loads("model", 1)) == once
    differing = loads("reference", 1) + loads("model", 2)
    assert tidy.named_once(differing) == differing


def test_an_alias_stays_if_its_name_is_still_in_use():
    assert tidy.without_alias(["with c():\n    it = f()", "model = it"]) == ["with c():\n    model = f()"]
    used = ["it = f()", "g(model)", "model = it"]
    assert tidy.without_alias(used) == used


def test_a_map_of_every_module_becomes_a_rule_only_if_that_gives_the_same():
    entries = {"": "0", "a": "0", "a.1": "1", "a.1.x": "2", "a.1.y": "1", "a.2": "0", "b": "1"}
    rule = by_prefix(entries)
    assert {name: str(eval(rule, {"name": name})) for name in entries} == entries
    assert by_prefix(entries | {"a.10": "0"}) is None


def test_a_long_condition_breaks_before_its_else():
    lines = wrapped(f"f({'a' * 60} if b else {'c' * 60})").splitlines()
    assert max(map(len, lines)) <= WIDTH and lines[1].lstrip().startswith("else")


def test_a_shorter_draft_must_fail_through_the_same_lines_and_have_a_control_that_passes():
    def raised(script_line, library_line):
        frames = f'  File "/x/script.py", line {script_line}\n  File "/lib.py", line {library_line}\n'
        return Ending(1, f"Traceback\n{frames}")

    endings = {"long": raised(9, 5), "short": raised(3, 5), "other": raised(3, 6), "passes": Ending(0, "")}
    trial = Trial(lambda text, _: endings[text], Ending(1, "Traceback"), "")
    assert trial.shows(Draft("long", "passes")) and trial.shows(Draft("short", "passes"))
    assert not trial.shows(Draft("other", "passes"))
    assert not trial.shows(Draft("short", "short"))
    assert not trial.shows(Draft("passes", "passes"))
    assert not all(trial.shows(Draft("short", "passes")) for _ in range(100))


def test_only_settings_that_keep_a_model_small_and_its_tensors_there_are_spare():
    def net(width=4, inner=8, huge=10**7, layers_more=0, eps=1e-5):
        more = (torch.nn.Linear(1, 1) for _ in range(layers_more))
        return torch.nn.Sequential(
            torch.nn.LayerNorm(width, eps), torch.nn.Linear(inner, 1), torch.nn.Linear(huge, 1), *more
        )

    pytest.importorskip("diffusers")
    assert cuts.spare(net, {"inner": 2, "huge": 2, "layers_more": 1, "eps": 0.1}) == (
        [("eps",)],
        [("inner",)],
    )


@pytest.mark.parametrize(("wrong", "said"), [(float("nan"), "a.scale has a NaN"), (0.0, "nothing new")])
def test_the_check_of_a_saved_tensor_passes_once_it_is_written(tmp_path, wrong, said):
    def save(value):
        save_file({"a.scale": torch.tensor([value])}, tmp_path / "model.safetensors")

    def check():
        exec("\n".join(lines), {"got": str(tmp_path), "load_file": load_file, "fnmatch": fnmatch, "sys": sys})

    save(wrong)
    lines = saved.unwritten(lambda it: it.__name__, Checkpoint(str(tmp_path), ["*.scale"]), "", None)
    with pytest.raises(SystemExit, match=said):
        check()
    save(0.5)
    check()
