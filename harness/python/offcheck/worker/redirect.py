"""Makes a worker import its library from a baseline's folders, whatever its adapter does to `sys.path`."""

import os
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import Distribution, DistributionFinder, MetadataPathFinder

from offcheck.worker.hiding import hide_listed

_FOLDERS = "OFFCHECK_IMPORT_FROM"


class _Finder:
    def __init__(self, folders: list[str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if path is not None or name in sys.stdlib_module_names:
            return None
        spec = PathFinder.find_spec(name, self._folders)
        # Any plain folder of a checkout, such as `datasets`, would pass for a namespace package.
        return spec if spec and spec.origin else None

    def find_distributions(self, context: DistributionFinder.Context) -> Iterable[Distribution]:
        ours = DistributionFinder.Context(name=context.name, path=self._folders)
        return MetadataPathFinder.find_distributions(ours) if context.path is sys.path else ()


def redirect_imports() -> None:
    if folders := os.environ.get(_FOLDERS):
        sys.meta_path.insert(0, _Finder(folders.split(os.pathsep)))
        hide_listed(folders.split(os.pathsep))
