"""For each built-in adapter, the same library calls as text."""

from importlib import import_module

from offcheck.scripts.libraries.base import Library
from offcheck.worker.loading import BUILT_IN


def load(name: str) -> Library:
    """Imports the library, to see what this release has."""
    module, class_name = BUILT_IN[name], name.title().replace("-", "")
    library: Library = getattr(import_module(f"{__name__}.{module}"), class_name)()
    return library
