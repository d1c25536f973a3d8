"""What an adapter offers and promises, checked before any case runs."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Collection
from typing import TYPE_CHECKING, get_args

from offcheck.adapter import Adapter
from offcheck.contract import Refusal
from offcheck.inheritance import overridden
from offcheck.wire import PROTOCOL, Broken, Json
from offcheck.worker.loading import BUILT_IN_PACKAGE
from offcheck.worker.vocabulary import BRINGS, CLAIMS, CLAUSES, OPT_IN_FEATURES, REQUIRES, STANDARD_FEATURES

if TYPE_CHECKING:
    from offcheck.worker.machine import Machine

_HELPERS = ("stored", "inspecting", "before_forward", "after_forward", "reset", "reopen")
# The steps of a model's user that the worker takes itself, for an adapter that accepts the feature.
_PREPARING = {
    "scattered": "move-module",
    "view-tie": "bind-view",
    "keyword-only-node": "retrace",
    "method-node": "retrace",
    "changed-calls": "set-calls",
    "late-tensor": "set-calls",
}
METHODS = {
    name.replace("_", "-"): name
    for name, value in vars(Adapter).items()
    if inspect.isfunction(value) and name not in (*_HELPERS, "unpromised")
}


def declare(adapter: Adapter, machine: Machine) -> Json:
    """Returns the protocol's `Declaration`, or raises `Broken` with the adapter's file and line.

    The machine gets more devices if the adapter asks for them.
    """
    import torch

    offered = offered_by(adapter)
    _check_spelling(adapter)
    _check_operations(adapter, offered)
    _check_stored(adapter, offered)
    accepts = _names(adapter, "accepts", OPT_IN_FEATURES | STANDARD_FEATURES, "a feature")
    rejects = _names(adapter, "rejects", STANDARD_FEATURES, "a standard feature")
    if "kill" in accepts and not _defines(adapter, "reopen"):
        raise Broken(f"{place_of(adapter, 'kill')}: to accept `kill`, define the method `reopen`")
    claims = _names(adapter, "claims", CLAIMS, "an invariant or clause")
    advisories = _names(adapter, "advisories", CLAIMS, "an invariant or clause")
    if not claims and not advisories:
        raise Broken(
            f'{place_of(adapter)}: the adapter claims nothing: add `claims = ["accepts-valid", ...]`'
        )
    for refusal in adapter.refusals.values():
        check_name(adapter, "refusals", refusal, get_args(Refusal), "a refusal")
    added = {*_names(adapter, "added", offered, "one of its operations"), *_added_to_built_in(adapter)}
    if "ranks" in accepts:
        raise Broken(f"{place_of(adapter, 'ranks')}: write `ranks = True`, and take it out of `accepts`")
    accepts += ["ranks"] * (machine.forks and _has_ranks(adapter))
    if "many-devices" in accepts:
        machine.add_accelerators()
    preparing = {_PREPARING[name] for name in accepts if name in _PREPARING}
    preparing -= set() if machine.accelerators else {"move-module"}
    return {
        "protocol": PROTOCOL,
        "name": str(adapter.name or type(adapter).__name__),
        "version": str(adapter.version),
        "torch": str(torch.__version__),
        "accelerators": machine.accelerators,
        "operations": sorted(
            {"build", "forward", *offered, *preparing, *(BRINGS.get(op, op) for op in offered)}
        ),
        "added": sorted(added),
        "accepts": [name for name in accepts if name != "out-of-memory" or machine.fails_allocations],
        "rejects": rejects,
        "declines": _shapes(adapter, "declines"),
        "seldom": _shapes(adapter, "seldom"),
        "claims": claims,
        "advisories": advisories,
        "forks": machine.forks,
    }


def clauses_named(adapter: Adapter, names: Collection[str]) -> list[str]:
    """The clauses that the arguments of `unpromised` stand for."""
    for name in names:
        check_name(adapter, "unpromised", name, CLAIMS, "an invariant or clause")
    return sorted(each for each in CLAUSES if not names or each in names or each.partition(".")[0] in names)


def _defines(adapter: Adapter | type[Adapter], method: str) -> bool:
    found = getattr(adapter, method)
    return found is not None and getattr(found, "__func__", found) is not getattr(Adapter, method)


def offered_by(adapter: Adapter | type[Adapter]) -> set[str]:
    offered = {operation for operation, method in METHODS.items() if _defines(adapter, method)}
    return offered | {"copy"} if adapter.copies and callable(adapter.copy) else offered


def _has_ranks(adapter: Adapter) -> bool:
    """What a built-in adapter says is nothing about the methods that a subclass adds."""
    owner = next(cls for cls in type(adapter).__mro__ if "ranks" in vars(cls))
    is_inherited = owner is not type(adapter) and owner.__module__.startswith(BUILT_IN_PACKAGE)
    return adapter.ranks is True and not is_inherited


def _added_to_built_in(adapter: Adapter) -> set[str]:
    cls = next((cls for cls in type(adapter).__mro__ if cls.__module__.startswith(BUILT_IN_PACKAGE)), None)
    return offered_by(adapter) - offered_by(cls) if cls else set()


def _check_spelling(adapter: Adapter) -> None:
    """A misspelt method would go untested, and the run would pass."""
    missing = [method for method in (*METHODS.values(), *_HELPERS) if not _defines(adapter, method)]
    for name, _ in inspect.getmembers(type(adapter), inspect.isfunction):
        close = difflib.get_close_matches(name, missing, n=1, cutoff=0.85)
        if close and not name.startswith("_") and not hasattr(Adapter, name):
            advice = f"did you mean `{close[0]}`? If it is a helper, start its name with `_`"
            raise Broken(f"{place_of(adapter, f'def {name}(')}: `{name}` is not an operation: {advice}")


def _check_stored(adapter: Adapter, offered: set[str]) -> None:
    """Without `stored`, every offloaded value would be reported as lost."""
    only_moves = {"disk", "host-offload"} <= set(
        _names(adapter, "rejects", STANDARD_FEATURES, "a standard feature")
    )
    offloading = offered & ({"offload"} if only_moves else {"offload", "dispatch", "load"})
    if (offloading or adapter.ways) and not _defines(adapter, "stored"):
        method = min(offloading, default="ways")
        place = place_of(adapter, f"def {method}(")
        raise Broken(f"{place}: `{method}` needs the method `stored`, which says where offloaded values rest")


def _check_operations(adapter: Adapter, offered: set[str]) -> None:
    if not offered and not adapter.ways:
        methods = ", ".join(METHODS.values())
        raise Broken(f"{place_of(adapter)}: the adapter offers no operation: define one of {methods}")
    for operation in sorted(offered):
        if (needed := REQUIRES.get(operation)) and needed not in offered:
            place = place_of(adapter, f"def {METHODS[operation]}(")
            raise Broken(f"{place}: `{METHODS[operation]}` cannot be used alone: define `{METHODS[needed]}`")
    for method in (*METHODS.values(), *_HELPERS):
        if not _defines(adapter, method):
            continue
        expected = list(inspect.signature(getattr(Adapter, method)).parameters)
        try:
            inspect.signature(getattr(adapter, method)).bind(*expected[1:])
        except TypeError:
            place = place_of(adapter, f"def {method}(")
            raise Broken(f"{place}: write this method as `def {method}({', '.join(expected)})`") from None


def _listed(adapter: Adapter, attribute: str) -> Collection[str]:
    names = getattr(adapter, attribute)
    if isinstance(names, str) or not isinstance(names, Collection):
        raise Broken(f"{place_of(adapter, attribute)}: `{attribute}` must be a list of names, not {names!r}")
    return names


def _names(adapter: Adapter, attribute: str, known: Collection[str], what: str) -> list[str]:
    names = _listed(adapter, attribute)
    for name in names:
        check_name(adapter, attribute, name, known, what)
    return sorted(set(names))


def _shapes(adapter: Adapter, attribute: str) -> list[list[str]]:
    """What a class says of an operation is nothing about a subclass's own method for it."""
    shapes = [str(shape).split() for shape in _listed(adapter, attribute)]
    known = {*OPT_IN_FEATURES, *STANDARD_FEATURES, *METHODS, *_PREPARING.values(), "forward", "wrap"}
    for word in (word for shape in shapes for word in shape if not word.startswith("option:")):
        check_name(adapter, attribute, word, known, "a feature, an operation or `option:NAME`")
    changed = overridden(adapter, attribute)
    return [shape for shape in shapes if not changed.intersection(map(METHODS.get, shape))]


def check_name(adapter: Adapter, attribute: str, name: object, known: Collection[str], what: str) -> None:
    if isinstance(name, str) and name in known:
        return
    close = difflib.get_close_matches(str(name), known, n=1)
    advice = f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(sorted(known))}"
    raise Broken(f"{place_of(adapter, str(name))}: {name!r} in `{attribute}` is not {what}: {advice}")


def place_of(adapter: Adapter, text: str = "") -> str:
    """The file and line of `text` in the adapter's class, or else of the class itself."""
    cls = type(adapter)
    try:
        lines, first = inspect.getsourcelines(cls)
    except (OSError, TypeError):
        return cls.__name__
    offset = next((index for index, line in enumerate(lines) if text in line), 0)
    return f"{inspect.getfile(cls)}:{first + offset}"
