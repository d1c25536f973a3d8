"""`python -m offcheck.worker ADAPTER`"""

import os
import sys

from offcheck.worker.serve import serve

if __name__ == "__main__":
    # Every reply is flushed. Taking torch apart is slow, and fills stderr with notes on leaked types.
    os._exit(serve(sys.argv[1:]))
