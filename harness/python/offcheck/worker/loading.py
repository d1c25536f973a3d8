"""Finding an adapter, and saying what is wrong with one that does not load."""

import importlib
import importlib.util
import pkgutil
import sys
import traceback
from pathlib import Path
from types import ModuleType

from offcheck import adapters
from offcheck.adapter import Adapter
from offcheck.wire import Broken, printable

BUILT_IN_PACKAGE = adapters.__name__
BUILT_IN = {
    each.name.replace("_", "-"): each.name for each in pkgutil.iter_modules(adapters.__path__) if each.ispkg
}
USER_MODULE = "offcheck_adapter"


def load_adapter(name: str) -> Adapter:
    """Imports and creates the built-in adapter of this name, or the one in this file."""
    if name not in BUILT_IN and not Path(name).is_file():
        raise Broken(f"{name} is neither a file nor a built-in adapter ({', '.join(BUILT_IN)})")
    try:
        if name in BUILT_IN:
            return _only_adapter(importlib.import_module(f"{BUILT_IN_PACKAGE}.{BUILT_IN[name]}"))()
        return _only_adapter(_import_file(Path(name).resolve()))()
    except Broken:
        raise
    except (Exception, SystemExit) as error:
        raise Broken(_explain(name, error)) from None


def packages_of(adapter: Adapter) -> list[str]:
    """The library's top-level packages."""
    return list(adapter.packages) or [adapter.name.replace("-", "_")]


def adapter_file() -> Path | None:
    """`None` for a built-in adapter."""
    file = getattr(sys.modules.get(USER_MODULE), "__file__", None)
    return Path(file) if file else None


def name_in_library(adapter: Adapter, file: str) -> str | None:
    """A library file's path from the folder that holds its package.

    A user's adapter and the files beside it count as library too.
    """
    path, own = Path(file), adapter_file()
    for package in map(sys.modules.get, packages_of(adapter)):
        for top in getattr(package, "__path__", [getattr(package, "__file__", None)]):
            if top and path.is_relative_to(top):
                return printable(str(path.relative_to(Path(top).parent)))
    return printable(path.name) if own and path.parent == own.parent else None


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(USER_MODULE, path)
    if spec is None or spec.loader is None:
        raise Broken(f"{path} is not a Python file: an adapter's name ends in .py")
    # Last on the path, so that an adapter named after its library does not hide it.
    sys.path.append(str(path.parent))
    module = sys.modules[USER_MODULE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _only_adapter(module: ModuleType) -> type[Adapter]:
    classes = (each for each in vars(module).values() if isinstance(each, type) and issubclass(each, Adapter))
    defined = {cls for cls in classes if f"{cls.__module__}.".startswith(f"{module.__name__}.")}
    final = [cls for cls in defined if not any(cls in other.__mro__[1:] for other in defined)]
    if not final:
        raise Broken(f"{module.__file__} defines no subclass of offcheck.Adapter: add one")
    if len(final) > 1:
        names = ", ".join(sorted(cls.__name__ for cls in final))
        raise Broken(f"{module.__file__} defines several adapters ({names}): keep one in each file")
    return final[0]


def _explain(name: str, error: BaseException) -> str:
    if isinstance(error, SyntaxError):
        return f"{error.filename}:{error.lineno}: {type(error).__name__}: {error.msg}. Correct that line."
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename) == Path(name).resolve()]
    place = f"{own[-1].filename}:{own[-1].lineno}" if own else name
    if isinstance(error, ModuleNotFoundError):
        return (
            f"{place}: the adapter needs `{error.name}`, which {sys.executable} cannot import: "
            "install it there, or choose another interpreter with --python"
        )
    return (
        f"{place}: the adapter does not load: {type(error).__name__}: {error} "
        f"(raised at {frames[-1].filename}:{frames[-1].lineno}). "
        "Correct the adapter, or install a release of its library that works with this torch."
    )
