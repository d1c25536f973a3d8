"""`python -m offcheck.scripts`: reads findings as one line, and writes a line for each script it tries."""

import json
import os
import sys

from offcheck.worker.startup import import_torch

if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w", buffering=1) as replies:
        # What a library prints stays off the replies.
        os.dup2(2, 1)
        request = json.loads(sys.stdin.readline())
        import_torch(request["devices"])
        from offcheck.scripts.offer import offer_all

        offer_all(request, lambda line: print(json.dumps(line), file=replies))
    # Taking torch apart is slow.
    os._exit(0)
