"""`python -m offcheck.importing SOURCE [MAP]` prints one JSON object: the case, or why there is none."""

import sys
from importlib.util import find_spec

from offcheck.importing import BadInput, Missing, maps
from offcheck.wire import Json, Wire


def import_case(source: str, map_text: str | None = None) -> Json:
    device_map = {"": "disk"} if map_text is None else maps.read(map_text)
    if find_spec("torch") is None:
        raise Missing(f"{sys.executable} has no torch: install it, or choose another with --python")
    # Only now, so that a wrong map does not wait for torch.
    from offcheck.importing import sources, tree

    model = sources.build(source)
    maps.check_names(device_map, tree.names(model))
    steps = [{"op": "dispatch", "map": device_map}, {"op": "forward"}]
    return {**tree.describe(model), "steps": steps, "about": {"title": f"The tree of {type(model).__name__}"}}


if __name__ == "__main__":
    wire = Wire()
    try:
        wire.send({"case": import_case(*sys.argv[1:])})
    except BadInput as error:
        wire.send({"bad-input": str(error)})
    except Missing as error:
        wire.send({"missing": str(error)})
