"""`python -m offcheck.scripts`: reads findings as one line, and writes a line for each script it tries."""

import gc
import json
import os
import sys

from offcheck.wire import Wire
from offcheck.worker.startup import import_torch

if __name__ == "__main__":
    request, wire = json.loads(sys.stdin.readline()), Wire()
    # Imports leave little garbage. Collecting starts again before any script runs.
    gc.disable()
    import_torch(request["devices"])
    from offcheck.scripts.offer import offer_all

    offer_all(request, wire.send)
    # Taking torch apart is slow.
    os._exit(0)
