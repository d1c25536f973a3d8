"""Device maps as people paste them into bug reports."""

import os
import re
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path

from offcheck.importing import BadInput, notation, note, read_text

ACCELERATORS = 2
"""As many as are simulated."""


def read(text: str) -> dict[str, str]:
    """Reads a map that is given directly or in a file. Nothing in it is evaluated."""
    # Unlike Path.is_file, this does not raise on text that is too long for a name.
    is_file = os.path.isfile(text)
    if not is_file and not re.search(r"[{\[(=]|:\s", text):
        example = "{'encoder': 0, 'decoder': 'disk'}"
        raise BadInput(f"--map `{text}` is neither a file nor a map such as {example}")
    place = f"--map {text}" if is_file else "--map"
    entries: dict[str, str | int] = {}
    try:
        for line, key, written in notation.entries(read_text(Path(text)) if is_file else text):
            target = _target(written)
            if target is None:
                advice = "write 0, 'cuda:0', 'cpu' or 'disk'"
                raise notation.Unreadable(line, f"it sends `{key}` to `{written}`: {advice}")
            if entries.setdefault(key, target) != target:
                raise notation.Unreadable(
                    line, f"it sends `{key}` to both {entries[key]} and {target}: keep one"
                )
    except notation.Unreadable as error:
        raise BadInput(f"{place}, {error}") from None
    except BadInput as error:
        raise BadInput(f"--map {error}") from None
    if not entries:
        raise BadInput(f"{place} has no entries")
    return _fit(entries)


def _target(written: str) -> str | int | None:
    target = written.strip().lower()
    if accelerator := re.fullmatch(r"cuda|(?:cuda:)?([0-9]+)", target):
        return int(accelerator[1] or 0)
    return target if target in ("cpu", "disk") else None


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
