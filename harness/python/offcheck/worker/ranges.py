"""`python -m offcheck.worker.ranges ADAPTER`: the releases that an adapter can drive, and those it would get.

It reads sources and runs none. So it is quick, and works where the adapter or its library does not import.
"""

import ast
import json
import re
import sys
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from offcheck import adapters
from offcheck.wire import Broken, Json
from offcheck.worker.loading import BUILT_IN, BUILT_IN_PACKAGE
from offcheck.worker.redirect import redirect_imports

_NAME = "SUPPORTED_RELEASES"
_IMPORTED = re.compile(rf"^ *(?:from|import) {re.escape(BUILT_IN_PACKAGE)}(?:\.| import )(\w+)", re.MULTILINE)
_VERSION = re.compile(r"""^__version__\b[^"'\n(]*= *["']([^"'\n]+)["'] *(?:#.*)?$""", re.MULTILINE)


def describe(adapter: str) -> list[Json]:
    file = _file_of(BUILT_IN[adapter]) if adapter in BUILT_IN else Path(adapter)
    if adapter not in BUILT_IN:
        sys.path.append(str(file.resolve().parent))
    # Such an adapter chooses its own copy of the library, which only running it would show.
    is_plain = b"sys.path" not in file.read_bytes()
    return [
        {"library": library, "range": releases, "found": _version_of(library) if is_plain else None}
        for library, releases in _ranges(file).items()
    ]


def _file_of(built_in: str) -> Path:
    return Path(adapters.__path__[0], built_in, "__init__.py")


def _ranges(file: Path) -> dict[str, str]:
    """The file's own go before those of the built-in adapters that it imports."""
    tree = ast.parse(file.read_bytes())
    found: dict[str, str] = {}
    for name in _IMPORTED.findall(ast.unparse(tree)):
        if name in BUILT_IN.values() and _file_of(name) != file:
            found |= _ranges(_file_of(name))
    for node in tree.body:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value) if (
                name == _NAME
            ):
                try:
                    found |= {str(key): str(it) for key, it in ast.literal_eval(value or "").items()}
                except (ValueError, SyntaxError, AttributeError):
                    advice = 'write it out, as in {"mylib": ">=1.2"}'
                    raise Broken(f"{file}:{node.lineno}: `{_NAME}` is read and not run: {advice}") from None
    return found


def _version_of(library: str) -> str | None:
    """The source goes first, since a checkout has no metadata, or that of the day it was installed."""
    spec = find_spec(library.replace("-", "_")) if "." not in library else None
    if spec is None or spec.origin is None:
        return next((each.version for each in distributions(name=library)), None)
    origin, is_package = Path(spec.origin), bool(spec.submodule_search_locations)
    beside = [origin.with_name(name) for name in ("version.py", "_version.py") if is_package]
    for file in filter(Path.is_file, [origin, *beside]):
        if found := _VERSION.search(file.read_text(errors="replace")):
            return found[1]
    folder = origin.parents[is_package]
    return next((each.version for each in distributions(name=library, path=[str(folder)])), None)


if __name__ == "__main__":
    redirect_imports()
    try:
        print(json.dumps({"Ok": describe(sys.argv[1])}))
    except Broken as error:
        print(json.dumps({"Err": str(error)}))
