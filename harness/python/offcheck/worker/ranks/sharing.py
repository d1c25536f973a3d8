"""The memory that a process shares with others."""

import re
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage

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


def resident_bytes() -> str:
    """Of shared memory. It is much quicker to read than the mappings."""
    return Path("/proc/self/status").read_text().partition("RssShmem:")[2].partition("\n")[0]


class Locator:
    """Says where in shared memory a tensor is, in the same words in every process that has it."""

    def __init__(self) -> None:
        self._known: WeakKeyDictionary[UntypedStorage, tuple[int, Mapping | None]] = WeakKeyDictionary()
        self.mapped: list[Mapping] = []
        """As they were when they were last read. Empty this whenever they may have changed."""

    def __call__(self, tensor: Tensor) -> str | None:
        storage = tensor.untyped_storage()
        start, mapping = self._known.get(storage, (None, None))
        if start != storage.data_ptr():
            start = storage.data_ptr()
            if not (mapping := self._having(start)):
                self.mapped = mappings()
                mapping = self._having(start)
            self._known[storage] = start, mapping
        return mapping and f"{mapping.file} {mapping.offset + tensor.data_ptr() - mapping.start}"

    def _having(self, address: int) -> Mapping | None:
        return next((it for it in self.mapped if it.start <= address < it.end), None)
