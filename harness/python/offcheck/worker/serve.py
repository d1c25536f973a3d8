"""The request loop, and the forks that it runs in. Nothing here imports torch."""

from __future__ import annotations

import os
import traceback
from typing import TYPE_CHECKING

from offcheck.wire import Broken, Json, Wire, printable
from offcheck.worker import locks, parent
from offcheck.worker.exits import describe, exit_after
from offcheck.worker.startup import start

if TYPE_CHECKING:
    from offcheck.worker.backend import Backend

# A fork's exit statuses when it was asked to refresh, and when its input has ended. Libraries are
# unlikely to exit with these.
REFRESH = 75
HUNG_UP = 76


def serve(arguments: list[str]) -> int:
    """Serves until the input ends, and returns the exit status."""
    os.register_at_fork(after_in_child=locks.stop_sharing)
    wire = Wire()
    try:
        while (request := wire.receive()) and request[0] == "fork":
            wire, arguments = parent.fork(wire, **request[1]), [request[1]["adapter"]]
        if request is None:
            return 0
        if len(arguments) != 1:
            raise Broken("usage: python -m offcheck.worker ADAPTER (a built-in name, or a Python file)")
        if request[0] != "hello":
            raise Broken("the first request must be hello")
        backend, declaration = start(arguments[0], request[1])
    except Exception as error:
        wire.send(_error_reply(error))
        return 1
    wire.send({"hello": declaration})
    if declaration["forks"]:
        _supervise(wire, backend)
    else:
        _answer(wire, backend)
    return 0


def _supervise(wire: Wire, backend: Backend) -> None:
    """Serves from one fork after another.

    offcheck waits for each reply, so no request is ever left in the buffer of a fork that dies.
    """
    while True:
        child = os.fork()
        if child == 0:
            exit_after(lambda: _answer(wire, backend), hung_up=HUNG_UP)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status == HUNG_UP:
            return
        wire.send({"ready": {}} if status == REFRESH else {"died": {"how": describe(status)}})


def _answer(wire: Wire, backend: Backend) -> int:
    """Answers requests, and returns the status that says why it stopped."""
    from offcheck.worker.ranks.team import Team

    team = Team(backend, _reply_or_error)
    while True:
        try:
            request = wire.receive()
            # The ranks are forks of this process as it was, with the real model that it had open then.
            if request is None or request[0] == "refresh" or {"open", "warm"} & request[1].keys():
                team.stop()
            if request is None:
                return HUNG_UP
            if request[0] == "refresh":
                backend.refresh()
                return REFRESH
            reply = team.relay(**request[1]) if request[0] == "ranks" else _reply(backend, *request)
        except Exception as error:
            reply = _error_reply(error)
        wire.send(reply)


def _reply_or_error(backend: Backend, request: str, fields: Json) -> Json:
    try:
        return _reply(backend, request, fields)
    except Exception as error:
        return _error_reply(error)


def _reply(backend: Backend, request: str, fields: Json) -> Json:
    match request:
        case "act":
            fault, chosen = fields.get("fault"), fields.get("options", {})
            return {"acted": backend.act(fields["model"], fields["action"], fault, chosen)}
        case "look":
            return backend.look(fields["values"])
        case "begin":
            backend.begin(fields["reuse"])
            return {"ready": {}}
        case "end":
            return {"ended": {"memory": backend.end()}}
        case "reopen":
            return {"reopened": backend.reopen(fields["folder"])}
        case "trace":
            return {"traced": backend.tracer.switch(fields["on"])}
        case "real":
            return {"real": backend.about_real_model(fields)}
        case "adapter":
            return backend.about_adapter(fields)
        case "hello":
            raise Broken("hello was already said")
    raise Broken(f"{request!r} is not a request that this worker knows")


def _error_reply(error: Exception) -> Json:
    if isinstance(error, Broken):
        message = str(error)
    else:
        message = "offcheck's worker failed:\n" + "".join(traceback.format_exception(error, limit=-6))
    return {"error": {"message": printable(message)}}
