"""The fork's side of a run: the program's steps, and what is told of each."""

import sys
import sysconfig
from multiprocessing.connection import Connection
from typing import Any

from offcheck.contract import Declined
from offcheck.models.repertoire import takes
from offcheck.models.steps import dtype_of
from offcheck.networks.values import DTYPES
from offcheck.wire import Json, printable
from offcheck.worker.blame import Blame
from offcheck.worker.machine import Machine
from offcheck.worker.programs.placing import AS_WRITTEN, Placer
from offcheck.worker.programs.run import answer
from offcheck.worker.programs.starting import Skipped
from offcheck.worker.programs.witness import Witness
from offcheck.worker.real import conditions
from offcheck.worker.real.handling import raised_in_library
from offcheck.worker.real.outline import described, names_of, units_of


class Acting:
    """It answers when the first step is about to begin, after each step, and at the end."""

    def __init__(self, connection: Connection, placer: Placer, witness: Witness, machine: Machine) -> None:
        self._connection, self._placer, self._witness, self._machine = connection, placer, witness, machine
        self._step: str | None = None
        self._outlines: list[Json] = []
        placer.on_placed = self._add

    def begin(self, name: str) -> None:
        if self._step is None:
            answer(self._connection, {"seen": {"status": {"is": "done"}}})
        else:
            self._witness.begin()
        self._step, self._placer.declined = name, None
        conditions.seed()

    def end(self, error: BaseException | None) -> None:
        has_models = self._witness.has_models()
        seen = self._witness.end(error) | {"status": self._status(error)}
        about = {"step": self._step, "has_models": has_models, "uncompared": self._witness.uncompared()}
        answer(self._connection, {"seen": seen} | about)

    def finish(self, error: BaseException | None) -> None:
        """With an error if it got to no step."""
        seen = {"status": self._status(error or Declined("it has no more steps"))}
        answer(self._connection, {"seen": seen, "outlines": self._outlines, "imports": _installed_modules()})

    def _add(self, model: Any, can_reload: bool) -> None:
        self._witness.add(model)
        if self._placer.layout is None:
            ways = (it for it in self._placer.ways.values() if it.applies(model))
            usable = [described(it, False) for it in ways if can_reload or takes(it, "model")]
            self._outlines.append(
                {
                    "architecture": type(model).__name__,
                    "dtype": next((name for name, it in DTYPES.items() if it == dtype_of(model)), "f32"),
                    "units": units_of(model),
                    "ways": [
                        it | {"steps": [], "repeats": False} for it in (*usable, described(AS_WRITTEN, False))
                    ],
                    **names_of(model),
                }
            )

    def _status(self, error: BaseException | None) -> Json:
        placer, causes = self._placer, (error, error and error.__cause__, error and error.__context__)
        used = self._witness.devices
        if limit := next((it for it in causes if isinstance(it, self._machine.own_errors)), None):
            reason = f"the simulated devices cannot do this: {limit}"
        elif placer.declined or isinstance(error, (Declined, Skipped)):
            reason = str(placer.declined or error)
        elif placer.plain and any(isinstance(it, EOFError) for it in causes):
            reason = "it asks for input, and nobody is there to give any"
        elif not placer.plain and not placer.has_offloaded and (error is None or placer.way is AS_WRITTEN):
            reason = "nothing was offloaded"
        elif (
            placer.way is AS_WRITTEN
            and not placer.plain
            and used
            and ("cuda" in used) == (placer.device == "cpu")
        ):
            reason = f"as it is written, it does not run on {placer.device}"
        else:
            return {"is": "done"} if error is None else self._raised(error)
        return {"is": "declined", "reason": printable(reason)}

    def _raised(self, error: BaseException) -> Json:
        is_status = isinstance(error, SystemExit) and isinstance(error.code, int)
        message = f"exit status {error}" if is_status else printable(str(error))
        # pytest's account of the operands has their addresses.
        message = message.partition("\n + ")[0]
        origin = Blame(self._placer.adapter, ()).origin(error) or raised_in_library(error)
        return {
            "is": "raised",
            "error": type(error).__name__,
            "message": message,
            "origin": origin,
            "refusal": None,
        }


def _installed_modules() -> list[str]:
    """Those that the next runs need not import again. pytest has to import its plugins and tests itself."""
    library = sysconfig.get_path("stdlib")

    def is_installed(module: Any) -> bool:
        file, loader = (vars(module).get(it) for it in ("__file__", "__loader__"))
        is_plain = "pytest" not in type(loader).__module__
        return is_plain and ("-packages/" in str(file) or str(file).startswith(library))

    modules = [(name, it) for name, it in list(sys.modules.items()) if hasattr(it, "__dict__")]
    return [name for name, module in modules if is_installed(module) and "__main__" not in name]
