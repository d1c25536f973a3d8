"""`python -m offcheck.scripts SETTING`: reads a line of findings, and writes one for each script it tries."""

import gc
import json
import os
import sys

from offcheck.wire import Json, Wire
from offcheck.worker.startup import import_torch


def _import_ahead(setting: Json) -> None:
    """Real models' scripts all need the same devices, so their library need not wait for the findings."""
    from offcheck import simcuda
    from offcheck.worker.loading import BUILT_IN, load_adapter

    if setting["of_models"] and setting["devices"] != "cuda" and setting["adapter"] in BUILT_IN:
        if setting["devices"] == "sim":
            simcuda.install()
        load_adapter(setting["adapter"])


if __name__ == "__main__":
    setting, findings, wire = json.loads(sys.argv.pop()), os.fdopen(os.dup(0)), Wire()
    # Imports leave little garbage. Collecting starts again before any script runs.
    gc.disable()
    import_torch(setting["devices"])
    from offcheck.scripts.offer import offer_all

    _import_ahead(setting)
    offer_all({**setting, "findings": json.loads(findings.readline())}, wire.send)
    # Taking torch apart is slow.
    os._exit(0)
