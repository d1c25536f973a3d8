"""Running a script, and other work, in a process of its own."""

import json
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple


class Ending(NamedTuple):
    status: int
    """The exit status, or the negated number of a signal."""
    output: str

    def meets(self, wanted: "Ending") -> bool:
        """Whether it has that status, and that text in its output."""
        return self.status == wanted.status and wanted.output in self.output


def in_fork(work: Callable[[], object]) -> Any:
    """The result, as JSON carries it, of work that must leave no trace in this process."""
    with tempfile.TemporaryFile("w+") as result:
        if not (child := os.fork()):
            try:
                json.dump(work(), result)
                result.flush()
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        if os.waitpid(child, 0)[1] != 0:
            raise ChildProcessError("a fork failed")
        result.seek(0)
        return json.load(result)


def run(
    code: str, seconds: float, prepare: Callable[[], object] | None, finish: Callable[[], object] = tuple
) -> Ending:
    """Runs a script in a fork, between `prepare` and `finish`.

    Without `prepare` it gets a new interpreter, as CUDA needs.
    """
    with tempfile.TemporaryDirectory() as folder:
        file, log = Path(folder, "script.py"), Path(folder, "output")
        file.write_text(code)
        if not (child := os.fork()):
            status = 2
            try:
                output = os.open(log, os.O_WRONLY | os.O_CREAT)
                os.dup2(output, 1)
                os.dup2(output, 2)
                # The alarm outlasts an exec.
                signal.setitimer(signal.ITIMER_REAL, seconds)
                if prepare is None:
                    os.execv(sys.executable, [sys.executable, str(file)])
                prepare()
                status = _as_main(file)
                finish()
                sys.stdout.flush()
                sys.stderr.flush()
            finally:
                os._exit(status)
        return Ending(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), log.read_text(errors="replace"))


def _as_main(file: Path) -> int:
    """The status that the interpreter would exit with."""
    try:
        try:
            exec(compile(file.read_text(), file, "exec"), {"__name__": "__main__"})
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            return 1
    except SystemExit as ending:
        if isinstance(ending.code, str):
            print(ending.code, file=sys.stderr)
            return 1
        return ending.code or 0
    return 0
