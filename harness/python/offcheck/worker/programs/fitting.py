"""A layout that was made for one of a program's models, for any other that it loads."""

from typing import Any

from offcheck.contract import DeviceMap, Target
from offcheck.wire import Json


def fitted(placing: dict[str, Any], made_for: list[Json], units: list[Json]) -> dict[str, Any]:
    """Both lists are of units, as in an outline."""
    if "device_map" in placing and [it["path"] for it in made_for] != [it["path"] for it in units]:
        return placing | {"device_map": _map(placing["device_map"], made_for, units, placing["device"])}
    if "budgets" in placing:
        ours, theirs = (sum(unit["bytes"] for unit in each) for each in (units, made_for))
        return placing | {"budgets": {key: size * ours // theirs for key, size in placing["budgets"].items()}}
    return placing


def _map(given: DeviceMap, made_for: list[Json], units: list[Json], device: str) -> DeviceMap:
    """A part goes where that of its name does, or else where that of its kind and place in the order does."""

    def target_of(path: str) -> Target | None:
        keys = [key for key in given if not key or f"{path}.".startswith(f"{key}.")]
        return given[max(keys, key=len)] if keys else None

    main: Target = "cpu" if device == "cpu" else int(device.removeprefix("cuda:"))
    parts = [unit for unit in units if unit["kind"] != "tensor"]
    targets: dict[int, Target] = {}
    for unit in parts:
        ours, theirs = (
            [it["path"] for it in each if it["kind"] == unit["kind"]] for each in (parts, made_for)
        )
        alike = theirs[ours.index(unit["path"]) * len(theirs) // len(ours)] if theirs else unit["path"]
        found = target_of(unit["path"] if unit["path"] in theirs else alike)
        targets.setdefault(unit["group"], main if found is None else found)
    return {unit["path"]: targets.get(unit["group"], main) for unit in units}
