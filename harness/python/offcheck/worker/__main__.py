"""`python -m offcheck.worker ADAPTER`"""

import sys

from offcheck.worker.serve import serve

if __name__ == "__main__":
    sys.exit(serve(sys.argv[1:]))
