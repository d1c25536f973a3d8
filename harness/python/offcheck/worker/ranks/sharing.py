"""The memory that a process shares with others."""

import re
from pathlib import Path
from typing import NamedTuple

SEGMENTS = Path("/dev/shm")
_SHARED = re.compile(r"^(\w+)-(\w+) r..s (\w+) (\S+ \d+) *(.*)$", re.MULTILINE)


class Mapping(NamedTuple):
    start: int
    end: int
    offset: int
    file: str
    """Its device and inode."""
    path: str

    @property
    def is_segment(self) -> bool:
        """Whether it is memory for data: no file in a folder of the case, and no lock."""
        path = Path(self.path)
        is_named = path.parent == SEGMENTS and not path.name.startswith("sem.")
        return is_named or self.path.startswith(("/memfd:", "/SYSV", "/dev/zero"))


def mappings() -> list[Mapping]:
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    found = _SHARED.findall("\n".join(line for line in lines if "-s " in line))
    return [
        Mapping(int(start, 16), int(end, 16), int(at, 16), file, path) for start, end, at, file, path in found
    ]


def place_of(address: int, among: list[Mapping]) -> str | None:
    """The same words in every process that has this byte."""
    return next(
        (f"{it.file} {it.offset + address - it.start}" for it in among if it.start <= address < it.end), None
    )
