"""`python -m offcheck.importing SOURCE [MAP]` prints one JSON object: the case, or why there is none."""

import json
import os
import sys
from importlib.util import find_spec
from typing import Any

from offcheck.importing import BadInput, Missing, maps


def import_case(source: str, map_text: str | None = None) -> dict[str, Any]:
    device_map = {"": "disk"} if map_text is None else maps.read(map_text)
    if find_spec("torch") is None:
        raise Missing(f"{sys.executable} has no torch: install it, or choose another with --python")
    # Only now, so that a wrong map does not wait for torch.
    from offcheck.importing import sources, tree

    model = sources.build(source)
    maps.check_names(device_map, tree.names(model))
    steps = [{"op": "dispatch", "map": device_map}, {"op": "forward"}]
    return {**tree.describe(model), "steps": steps, "about": {"title": f"The tree of {type(model).__name__}"}}


def main() -> None:
    answer: dict[str, Any]
    with os.fdopen(os.dup(1), "w") as output:
        # What the model's code prints must not land in the answer.
        os.dup2(2, 1)
        try:
            answer = {"case": import_case(*sys.argv[1:])}
        except BadInput as error:
            answer = {"bad-input": str(error)}
        except Missing as error:
            answer = {"missing": str(error)}
        json.dump(answer, output)


if __name__ == "__main__":
    main()
