"""What must be equal in two reports on the same cases, one from real and one from simulated devices."""

from typing import Any

Json = dict[str, Any]

# Only the simulator counts the bytes of the host, and the reference's bytes on a device.
_COUNTED = "bounded-memory."
# A real allocator cannot be told when to hand out a freed address.
_BY_LUCK = "address-reuse"
# What these cells of a model's table try depends on the number of accelerators.
_DRAWN = ("random", "with options")


def common_declaration(declarations: list[Json]) -> Json:
    """The fields that make each side offer and claim only what all can. Streams would race by luck."""
    accepts = set.intersection(*(set(each["accepts"]) for each in declarations))
    return {
        "accelerators": min(each["accelerators"] for each in declarations),
        "accepts": sorted(accepts),
        "rejects": sorted({feature for each in declarations for feature in each["rejects"]}),
        "options": [each for each in declarations[0].get("options", ()) if not each.get("for_streams")],
    }


def findings(report: Json) -> set[str]:
    """Each by its clause, with its known entry or else the error that it raises, if any."""

    def describe(finding: Json) -> str:
        error = finding.get("error") and f"{finding['error']} in {finding.get('origin')}"
        return f"{finding['clause']} ({finding['cause'] if finding['known'] else error or 'new'})"

    return {describe(finding) for finding in report["findings"] if _BY_LUCK not in finding["needs"]}


def differences(real: Json, simulated: Json) -> list[str]:
    found = []
    if real["cases_digest"] != simulated["cases_digest"]:
        found.append("the two sides did not run the same cases")
    lucky = {
        each["clause"] for side in (real, simulated) for each in side["findings"] if _BY_LUCK in each["needs"]
    }
    for clause, tally in real["clauses"].items():
        statuses = tally["status"], simulated["clauses"][clause]["status"]
        uncounted = clause.startswith(_COUNTED) and statuses == ("not-exercised", "held")
        if statuses[0] != statuses[1] and not uncounted and clause not in lucky:
            found.append(f"{clause}: {statuses[0]} on real devices, {statuses[1]} on simulated ones")
    found += [f"only on real devices: {each}" for each in sorted(findings(real) - findings(simulated))]
    found += [f"only on simulated devices: {each}" for each in sorted(findings(simulated) - findings(real))]
    return found


def model_differences(real: Json, simulated: Json) -> list[str]:
    """The cells in which the tables of real models differ, of those that mean the same on both sides."""
    alike = real["accelerators"] == simulated["accelerators"]

    def cells(report: Json) -> dict[str, str]:
        return {
            f"{name}, {layout}": cell
            for name, model in report["models"].items()
            for layout, cell in model["layouts"].items()
            if alike or layout not in _DRAWN
        }

    ours, theirs, none = cells(real), cells(simulated), "not run"
    return [
        f"{cell}: {ours.get(cell, none)} on real devices, {theirs.get(cell, none)} on simulated ones"
        for cell in sorted(ours.keys() | theirs if alike else ours.keys() & theirs)
        if ours.get(cell) != theirs.get(cell)
    ]
