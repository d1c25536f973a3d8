"""The lines that look into the checkpoint which a step has saved."""

from collections.abc import Callable
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from offcheck.contract import Checkpoint
from offcheck.models import saved, steps
from offcheck.scripts.brief import Unscriptable
from offcheck.scripts.real import checks
from offcheck.scripts.syntax import used_names

_SETTINGS, _WEIGHTS = "config.json", "model.safetensors"
Namer = Callable[[Any], str]


def _tensors(name: Namer, folder: str, expression: str) -> str:
    """What reads them all. The `expression` gives the script's `folder`."""
    read = name(load_file)
    if Path(folder, _WEIGHTS).exists():
        return f"{read}({expression} + '/{_WEIGHTS}')"
    return f"dict(item for file in Path({expression}).glob('*.safetensors') for item in {read}(file).items())"


def compared(name: Namer, sides: dict[str, Checkpoint], attribute: str, path: str | None) -> list[str]:
    """`sides` are `expected` and `got`. In the script, that `attribute` of each is its folder."""
    expected, got = map(saved.result_of, sides.values())
    if path and path.startswith(_SETTINGS):
        read = {it: f"json.loads(Path({it}{attribute}, {_SETTINGS!r}).read_text())" for it in sides}
        check = checks.results(expected[_SETTINGS], got[_SETTINGS], path[len(_SETTINGS) + 1 :])
    else:
        read = {side: _tensors(name, each.folder, side + attribute) for side, each in sides.items()}
        check = checks.results(expected, got, path)
    return [*(f"{side} = {text}" for side, text in read.items() if side in used_names(*check)), *check]


def unwritten(name: Namer, got: Checkpoint, attribute: str, original: str | None) -> list[str]:
    """`original` is the script's `checkpoint`, if it has one."""
    which = saved.unwritten(got.folder, steps.saved_in(original) if original else {}, got.changes)
    if which is None:
        raise Unscriptable("with these weights, all is written")
    lines = [f"got = {_tensors(name, got.folder, 'got' + attribute)}"]
    if which not in got.changes:
        return [*lines, *checks.bug_if(f"got[{which!r}].float().isnan().any()", f"{which} has a NaN")]
    lines += [
        f"before = {_tensors(name, original, 'checkpoint') if original else {}}",
        f"got = {{key: value.float() for key, value in got.items() if {name(fnmatch)}(key, {which!r})}}",
    ]
    same = "all(value.equal(before.get(key, 0 * value).float()) for key, value in got.items())"
    return [*lines, *checks.bug_if(same, f"nothing new is saved in {which}")]
