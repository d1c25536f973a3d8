"""Device maps as people paste them into bug reports."""

import ast
import os
import re
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path

from offcheck.importing import BadInput, note

ACCELERATORS = 2
"""As many as are simulated."""


def read(text: str) -> dict[str, str]:
    """Reads JSON or a Python repr, given directly or in a file. Nothing in it is evaluated."""
    try:
        # Unlike Path.is_file, this does not raise on text that is too long for a name.
        source = Path(text).read_text(encoding="utf-8-sig") if os.path.isfile(text) else text
        entries = dict(_entries(ast.parse(source.strip(), mode="eval").body))
    except (OSError, SyntaxError, ValueError, RecursionError) as error:
        example = "{'encoder': 0, 'decoder': 'disk'}"
        raise BadInput(f"--map is neither a readable file nor a map such as {example}") from error
    if not entries:
        raise BadInput("--map has no entries")
    return _fit(entries)


def _entries(node: ast.expr | None) -> list[tuple[str, str | int]]:
    match node:
        case ast.Dict(keys=keys, values=values):
            return [_entry(key, value) for key, value in zip(keys, values, strict=True)]
        # OrderedDict({...}), or before Python 3.12, OrderedDict([(key, value), ...]).
        case ast.Call(args=[inner]):
            return _entries(inner)
        case ast.List(elts=pairs):
            return [entry for pair in pairs for entry in _entries(pair)]
        case ast.Tuple(elts=[key, value]):
            return [_entry(key, value)]
    raise ValueError


def _entry(key: ast.expr | None, value: ast.expr) -> tuple[str, str | int]:
    if not (isinstance(key, ast.Constant) and isinstance(key.value, str)):
        raise ValueError
    # device(type='cuda', index=0) is how a torch.device prints.
    parts = (
        [*value.args, *(word.value for word in value.keywords)] if isinstance(value, ast.Call) else [value]
    )
    target = ":".join(str(ast.literal_eval(part)) for part in parts).strip().lower()
    if target in ("cpu", "disk"):
        return key.value, target
    if accelerator := re.fullmatch(r"cuda|(?:cuda:)?([0-9]+)", target):
        return key.value, int(accelerator[1] or 0)
    raise BadInput(f"--map sends `{key.value}` to `{target}`: write 0, 'cuda:0', 'cpu' or 'disk'")


def _fit(entries: dict[str, str | int]) -> dict[str, str]:
    """Deals the accelerators out in turn if there are too many, so that neighbours still differ."""
    used = sorted({target for target in entries.values() if isinstance(target, int)})
    number = {index: index for index in used}
    if used and used[-1] >= ACCELERATORS:
        number = {index: rank % ACCELERATORS for rank, index in enumerate(used)}
        moves = ", ".join(f"{old} is {new}" for old, new in number.items())
        note(f"a case has {ACCELERATORS} accelerators, so {moves}")
    return {key: f"cuda:{number[to]}" if isinstance(to, int) else to for key, to in entries.items()}


def check_names(device_map: Collection[str], names: Collection[str]) -> None:
    """Refuses a key that the model lacks, which most often means that the map is for another class."""
    for key in device_map:
        if key not in names:
            hint = "".join(f": did you mean `{name}`?" for name in get_close_matches(key, names, n=1))
            raise BadInput(f"--map names `{key}`, which the model does not have{hint}")
