"""`python -m offcheck.worker.origin ADAPTER_OR_LIBRARY DEVICES`: says where the code under test comes from.

For a library's name this imports nothing, and so is quick. An adapter's file has to be loaded.
"""

import base64
import hashlib
import json
import os
import sys
from importlib.metadata import Distribution, distributions
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

from offcheck.wire import Json, Wire
from offcheck.worker.loading import USER_MODULE, load_adapter, packages_of
from offcheck.worker.startup import import_torch

_OURS = ("offcheck", "__main__", "sitecustomize", "usercustomize")


def describe(name: str, devices: str) -> Json:
    """`code` is the library's package. If an adapter names none, it is the user's own modules."""
    package = name.replace("-", "_")
    if name.endswith(".py"):
        import_torch(devices)
        from offcheck.worker.machine import set_up

        set_up(devices)
        before = set(sys.modules)
        adapter = load_adapter(name)
        package = packages_of(adapter)[0]
        if not (adapter.packages or package in sys.modules) or _place(package) in (None, _place(USER_MODULE)):
            added = (each for each in sys.modules.keys() - before if "." not in each and each not in _OURS)
            own = {place for each in added if (place := _place(each)) and not _is_installed(place)}
            return {"code": sorted(map(str, own)), "is_package": False}
    place = _place(package)
    found: Json = {"code": [str(place)] if place else [], "is_package": True}
    for each in distributions(name=package):
        folder = Path(str(each.locate_file(""))).resolve()
        source = urlparse(json.loads(each.read_text("direct_url.json") or "{}").get("url", ""))
        if source.scheme == "file" and place and place.parent == folder:
            found["built_from"] = url2pathname(source.path)
        elif not source.scheme and _is_intact(each, package):
            found.setdefault("releases", []).append({"version": each.version, "folder": str(folder)})
    return found


def _place(module: str) -> Path | None:
    """The folder of a top-level package, or the file of a module."""
    try:
        spec = find_spec(module)
    except (ImportError, ValueError):
        return None
    if spec is None or not spec.has_location or spec.origin is None:
        return None
    file = Path(spec.origin).resolve()
    return file.parent if spec.submodule_search_locations else file


def _is_installed(place: Path) -> bool:
    return place.is_relative_to(Path(os.__file__).resolve().parent) or place.parent.name.endswith("-packages")


def _is_intact(distribution: Distribution, package: str) -> bool:
    """Whether the package's Python files are as they were installed."""

    def digest(file: Path, mode: str) -> str:
        return base64.urlsafe_b64encode(hashlib.new(mode, file.read_bytes()).digest()).decode().rstrip("=")

    listed = (file for file in distribution.files or () if file.suffix == ".py")
    files = [(Path(file.locate()), file.hash) for file in listed if Path(file.parts[0]).stem == package]
    return bool(files) and all(
        recorded and file.is_file() and digest(file, recorded.mode) == recorded.value
        for file, recorded in files
    )


if __name__ == "__main__":
    Wire().send(describe(*sys.argv[1:]))
    # Taking torch apart is slow.
    os._exit(0)
