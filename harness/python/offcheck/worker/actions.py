"""The protocol's actions, each prepared apart from the call that is measured and judged."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from offcheck.adapter import Adapter
from offcheck.contract import Declined, Layout
from offcheck.networks.build import build
from offcheck.networks.graph import Graph, trace
from offcheck.networks.modules import ShiftHook, call, move, program_of
from offcheck.networks.values import CPU, DTYPES, create, decode, decode_map, decode_target, encode
from offcheck.networks.wrappers import wrap
from offcheck.wire import Broken, Json
from offcheck.worker import answers
from offcheck.worker.answers import expect
from offcheck.worker.case import Case, Model
from offcheck.worker.vocabulary import ANSWERS, PLACING


@dataclass
class Prepared:
    """An action whose arguments exist. Dropping it drops them."""

    run: Callable[[], object]
    """The part that faults are injected into, and whose errors are the library's."""
    finish: Callable[[Any], Json | None] = lambda _: None
    """Takes note of what `run` returned, and gives the answer."""


class CallersError(Exception):
    """What the body of a scope raises when a case leaves it by an error."""


# How each field of an action becomes an argument. Those not named here are passed as they are.
_ARGUMENTS: dict[str, Callable[[Any], object]] = {
    "map": decode_map,
    "main": torch.device,
    "device": torch.device,
    "layout": lambda fields: Layout(fields["buffers"], fields["preload"], Path(fields["folder"])),
    "checkpoint": Path,
    "folder": Path,
    "dtype": DTYPES.get,
    "value": decode,
    "new": lambda spec: create(spec, CPU, parameter=True),
    "budgets": lambda budgets: {decode_target(device): size for device, size in budgets.items()},
}


@cache
def fields_of(method: str) -> list[str]:
    """The fields of an action that a method of `Adapter` takes after the model, in its order."""
    names = list(inspect.signature(getattr(Adapter, method)).parameters)[2:]
    return ["map" if name == "device_map" else name for name in names]


class Action:
    """One action on one model. Those that are more than one call have a method named after them."""

    def __init__(self, adapter: Adapter, case: Case, number: int, fields: Json) -> None:
        self.adapter = adapter
        self.case = case
        self.number = number
        self.fields = fields
        self.method: str = fields["op"].replace("-", "_")

    @property
    def model(self) -> Model:
        return self.case.model(self.number)

    def prepare(self) -> Prepared:
        """A step that the worker takes itself is done here, and leaves nothing to run."""
        if hasattr(Action, self.method):
            return getattr(self, self.method)() or Prepared(lambda: None)
        operation, run = self.fields["op"], self._with_fields(*fields_of(self.method))
        if operation in ANSWERS:
            return Prepared(run, partial(answers.answer, self.adapter, self.method, ANSWERS[operation]))
        return Prepared(run, self._take_root) if operation in PLACING else Prepared(run)

    def _with(self, *arguments: object) -> Callable[[], object]:
        return partial(getattr(self.adapter, self.method), self.model.root, *arguments)

    def _with_fields(self, *names: str) -> Callable[[], object]:
        fields = [(name, self.fields.get(name)) for name in names]
        return self._with(
            *(_ARGUMENTS[name](field) if name in _ARGUMENTS else field for name, field in fields)
        )

    def _take_root(self, result: nn.Module | None) -> None:
        holds = result is None or isinstance(result, nn.Module)
        expect(self.adapter, self.method, result, holds, "the model or None")
        if result is not None:
            self.model.root = result

    def _parent(self, path: str) -> tuple[nn.Module, str]:
        parent, _, name = path.rpartition(".")
        return self.model.root.get_submodule(parent), name

    def _module(self) -> nn.Module:
        return self.model.root.get_submodule(self.fields["module"])

    def build(self) -> None:
        self.case.drop(self.number)
        self.case.models[self.number] = Model(build(self.fields["tree"], torch.device(self.fields["device"])))

    def copy(self) -> Prepared:
        def finish(root: nn.Module) -> None:
            expect(self.adapter, "copy", root, isinstance(root, nn.Module), "the copy")
            self.case.drop(self.number)
            self.case.models[self.number] = Model(root)

        return Prepared(partial(self.adapter.copy, self.case.model(self.fields["from"]).root), finish)

    def wrap(self) -> None:
        if self.fields["module"]:
            parent, name = self._parent(self.fields["module"])
            parent._modules[name] = wrap(parent.get_submodule(name), self.fields["style"])
        else:
            self.model.root = wrap(self.model.root, self.fields["style"])

    def move_module(self) -> None:
        move(self._module(), self.fields["device"])

    def bind_view(self) -> None:
        base, (owner, name) = getattr(*self._parent(self.fields["of"])), self._parent(self.fields["tensor"])
        view = base.data.t() if self.fields["transposed"] else base.data
        if isinstance(base, nn.Parameter):
            owner._parameters[name] = nn.Parameter(view, base.requires_grad)
        else:
            owner._buffers[name] = view

    def retrace(self) -> None:
        graph = self._module()
        assert isinstance(graph, Graph)
        trace(graph, self.fields["style"])

    def set_calls(self) -> None:
        program = program_of(self._module())
        program.earlier_calls.append(program.calls)
        program.calls = self.fields["calls"]

    def forward(self) -> Prepared:
        root, x = self.model.root, decode(self.fields["input"]).to(self.fields["device"])

        def run() -> object:
            self.adapter.before_forward(root)
            with torch.no_grad():
                returned = call(root, x)
            self.adapter.after_forward(root, x, returned)
            return returned

        return Prepared(run, answers.output)

    def checkout(self) -> Prepared:
        def finish(result: Any) -> Json:
            holds = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Tensor)
            expect(self.adapter, "checkout", result, holds, "a pair of its transaction and the value")
            self.model.transactions[self.fields["txn"]] = result
            return {"value": encode(result[1])}

        return Prepared(self._with_fields("tensor"), finish)

    def edit(self) -> Prepared:
        _, value = self.model.transaction(self.fields["txn"])
        return Prepared(partial(value.detach().copy_, decode(self.fields["value"])))

    def commit(self) -> Prepared:
        (handle, value), given = self.model.transaction(self.fields["txn"]), self.fields.get("value")
        return Prepared(self._with(handle, decode(given) if given else value))

    def rollback(self) -> Prepared:
        handle, _ = self.model.transaction(self.fields["txn"])
        return Prepared(self._with(handle))

    def add_tensor(self) -> Prepared:
        path, role = self.fields["tensor"], self.fields["role"]
        owner, name = self._parent(path)

        def finish(_: object) -> None:
            program = program_of(owner)
            program.folded = [other for other in program.folded if other != name]
            if self.fields["folded"]:
                program.folded.append(name)

        new = create(self.fields["new"], CPU, parameter=role == "parameter")
        return Prepared(self._with(path, new, role != "non-persistent"), finish)

    def add_module(self) -> Prepared:
        return self._restructure(self._with(self.fields["module"], build(self.fields["tree"], CPU)))

    def delete_module(self) -> Prepared:
        return self._restructure(self._with_fields("module"))

    def _restructure(self, run: Callable[[], object]) -> Prepared:
        def decline() -> None:
            raise Declined(
                "a traced graph's calls are fixed, and tracing it again would undo the library's work"
            )

        caller, path = None, self.fields["module"]
        while path and (caller is None or isinstance(caller, (nn.ModuleList, nn.ModuleDict))):
            caller, path = self._parent(path)[0], path.rpartition(".")[0]
        return Prepared(decline if isinstance(caller, Graph) else run)

    def load_module(self) -> Prepared:
        return self._open(self._with_fields("module"))

    def keep_loaded(self) -> Prepared:
        return self._open(self._with())

    def _open(self, make: Callable[[], Any]) -> Prepared:
        def run() -> ExitStack:
            context, scope = make(), ExitStack()
            holds = isinstance(context, AbstractContextManager)
            expect(self.adapter, self.method, context, holds, "a context manager")
            scope.enter_context(context)
            return scope

        return Prepared(run, self.model.scopes.append)

    def exit_scope(self) -> Prepared:
        if not self.model.scopes:
            raise Broken("no scope is open on this model")
        scope = self.model.scopes.pop()

        def leave_by_error() -> None:
            with suppress(CallersError), scope:
                raise CallersError("the body of the scope fails on purpose")

        return Prepared(leave_by_error if self.fields["error"] else scope.close)

    def add_hook(self) -> Prepared:
        hook = ShiftHook(self.fields["hook"], self.fields["shift"])
        numbers = program_of(self._module()).user_hooks
        run = self._with(self.fields["module"], hook, self.fields["before"])
        return Prepared(run, lambda _: numbers.append(hook.number))

    def remove_hook(self) -> Prepared:
        numbers = program_of(self._module()).user_hooks
        return Prepared(self._with_fields("module", "hook"), lambda _: numbers.remove(self.fields["hook"]))
