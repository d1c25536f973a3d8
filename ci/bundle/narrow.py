"""`narrow.py FIELDS WORKER...`: runs a worker, with some fields of its declaration replaced.

The cases of a seed depend on the declaration. Given one declaration, real and simulated devices get
the same cases.
"""

import json
import subprocess
import sys


def main() -> int:
    fields, command = json.loads(sys.argv[1]), sys.argv[2:]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as worker:
        for line in worker.stdout or ():
            if line.startswith('{"hello"'):
                line = json.dumps({"hello": json.loads(line)["hello"] | fields}) + "\n"
            print(line, end="", flush=True)
    return worker.returncode


if __name__ == "__main__":
    sys.exit(main())
