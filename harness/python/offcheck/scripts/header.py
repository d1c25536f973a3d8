"""The docstring of a script: what it shows, with which releases, and what it needs."""

import re
import sys
import textwrap
from typing import Literal

from offcheck.adapter import Adapter
from offcheck.scripts.brief import Breach
from offcheck.scripts.wrapping import WIDTH
from offcheck.worker.loading import packages_of

Where = Literal["cpu", "real", "simulated"]


def header(
    adapter: Adapter,
    title: str,
    breach: Breach,
    notes: list[str],
    where: Where,
    accelerators: int,
    reused: str = "never",
    library: str = "",
) -> str:
    """`library` is the one that the model comes from."""
    versions = {adapter.name or type(adapter).__name__: adapter.version}
    for package in (*packages_of(adapter), library, "torch"):
        if version := getattr(sys.modules.get(package), "__version__", None):
            # A library may be imported without the hyphen in its name.
            named = (name for name in versions if name.replace("-", "") == package)
            versions.setdefault(next(named, package.replace("_", "-")), version)
    releases = ", ".join(f"{name} {version}".strip() for name, version in versions.items())
    status = "Exits with 1 if the bug shows."
    lines = [f"{releases}. {status}"] if len(releases + status) < WIDTH - 4 else [f"{releases}.", status]
    gpus = {2: "two GPUs", 3: "three GPUs", 4: "four GPUs"}.get(accelerators, "a GPU")
    options = f" --count {accelerators}" * (accelerators > 2) + " --reuse immediate" * (reused == "immediate")
    if breach.is_a_race:
        lines += [
            f"It uses {gpus}, where the output is wrong only sometimes. On simulated devices it never is.",
            f"To see the race on every run: python -m offcheck.simcuda{options} --races THIS_FILE",
        ]
    elif where != "cpu":
        seen = f"It uses {gpus}, and was seen on {where} devices." if accelerators else "It needs no GPU."
        lines.append(f"{seen} To simulate: python -m offcheck.simcuda{options} THIS_FILE")
        if reused == "immediate":
            lines.append(
                "It may show only when a freed address is used again, which that option makes certain."
            )
    notes = [
        part
        for note in notes
        for part in textwrap.wrap(note, WIDTH, break_long_words=False, break_on_hyphens=False)
    ]
    text = "\n".join([title, *lines, *notes])
    # A quote must not join the closing ones.
    escaped = re.sub(r'\\|"(?="|$)', r"\\\g<0>", text)
    return f'"""{escaped}"""\n'
