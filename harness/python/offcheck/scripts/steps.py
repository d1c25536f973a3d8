"""The statements of each step: what the user does, the call of the adapter, and the same on the reference."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from offcheck.networks.values import decode_map, decode_target
from offcheck.scripts import ranks, syntax, tree
from offcheck.scripts.brief import Brief, Step, Unscriptable, tensors
from offcheck.scripts.classes import Classes
from offcheck.scripts.syntax import assign, call, module_at, tensor_at
from offcheck.wire import Json
from offcheck.worker.actions import fields_of
from offcheck.worker.vocabulary import ANSWERS, PLACING

MODELS = ("model", "other")
REFERENCES = ("reference", "other_reference")
_VARIABLES = {None: "", "map": "device_map", "state": "state"}
"""What takes an answer, by its tag."""


class Mirror(str):
    """A statement that keeps the reference in step. It is left out if no check needs a reference."""


class Expectation(Mirror):
    """The forward of the reference. Only the last can be needed."""


@dataclass(eq=False)
class Call:
    """A call of one of the adapter's methods."""

    method: str
    arguments: list[str]
    into: str = ""
    """The variables that take its result."""
    optional: bool = False
    """Whether they keep their value if the result is `None`."""
    opens: str = ""
    """The variable of the scope that its result is entered in."""

    def __str__(self) -> str:
        text = call(f"adapter.{self.method}", *self.arguments)
        if self.opens:
            return f"{self.opens}.enter_context({text})"
        text = call("placed", self.into, text) if self.optional else text
        return f"{self.into} = {text}" if self.into else text


@dataclass
class Written:
    """One step."""

    action: Call | list[str]
    """The part in which the library runs."""
    before: list[str] = field(default_factory=list)
    opening: list[str] = field(default_factory=list)
    """What keeps several processes together, or has one lag."""
    refused: bool = False
    options: Json = field(default_factory=dict)


class Steps:
    """Writes steps in order. An operation that is more than one call of the adapter has a method here."""

    def __init__(self, brief: Brief, classes: Classes) -> None:
        self._brief, self.classes = brief, classes
        self.folders: dict[str, str] = {}
        """The variable for each folder of the case."""
        self.scopes: list[str] = []
        self._by_own_map = [False, False]
        self._checked_out: dict[int, str] = {}

    def write(self, step: Step) -> list[Written]:
        """The options of a forward take effect in a call of their own."""
        prepared = Written(Call("before_forward", [MODELS[step.model]]), options=step.options)
        written = [prepared] * (step.op == "forward" and bool(step.options)) + [self._write(step)]
        written[0].opening = ranks.opening(self._brief, step)
        return written

    def _write(self, step: Step) -> Written:
        if step.op in ("dispatch", "load", "remove") and not step.refused:
            self._by_own_map[step.model] = step.own_map
        method = getattr(self, f"_{step.op.replace('-', '_')}", self._call)
        written: Written = method(step)
        if step.refused:
            written.before = [line for line in written.before if not isinstance(line, Mirror)]
        written.before += ["device_map = with_indices(device_map)"] * step.own_map
        written.refused, written.options = step.refused, step.options
        return written

    def folder(self, path: str, stem: str) -> str:
        number = sum(name.startswith(stem) for name in self.folders.values())
        return self.folders.setdefault(path, f"{stem}_{number + 1}" if number else stem)

    def start(self, number: int, building: list[str]) -> list[str]:
        """Follows the statements that build a model."""
        model = MODELS[number]
        mirror = Mirror(f"{REFERENCES[number]} = copy.deepcopy({model})  # never offloaded")
        return [*building, mirror, *tree.move(self._brief.tree, model, self._brief.device)]

    def _call(self, step: Step, *before: str, **given: str) -> Written:
        """An argument that is not `given` is spelt from the action's field of that name."""
        spellings: dict[str, Callable[[Any], str]] = {
            "map": lambda targets: "device_map" if step.own_map else repr(decode_map(targets)),
            "main": lambda main: "main_device(device_map)" if step.own_map else syntax.device(main),
            "device": syntax.device,
            "dtype": lambda name: syntax.dtype(name) if name else "None",
            "budgets": lambda budgets: repr({decode_target(name): size for name, size in budgets.items()}),
            "no_split": lambda classes: repr(self.classes.named(classes)),
            "folder": lambda path: call("Path", self.folder(path, "saved_dir")),
            "layout": lambda layout: call(
                "Layout",
                repr(layout["buffers"]),
                repr(self.classes.named(layout["preload"])),
                call("Path", self.folder(layout["folder"], "offload_dir")),
            ),
        }
        method, model, places = step.op.replace("-", "_"), MODELS[step.model], step.op in PLACING
        arguments = [
            given.get(name) or spellings.get(name, repr)(step.action.get(name)) for name in fields_of(method)
        ]
        into = given.get("into") or (model if places else _VARIABLES.get(ANSWERS.get(step.op), "answer"))
        opens = given.get("opens", "")
        return Written(Call(method, [model, *arguments], into, places, opens), list(before))

    def _build(self, step: Step) -> Written:
        return Written([], self.start(step.model, [f"{MODELS[step.model]} = build()"]))

    def _copy(self, step: Step) -> Written:
        mirror = Mirror(f"{REFERENCES[step.model]} = copy.deepcopy({REFERENCES[0]})")
        return Written(Call("copy", [MODELS[0]], MODELS[step.model]), [mirror])

    def _forward(self, step: Step) -> Written:
        root, device, model = step.tree["modules"][0], step.action["device"], MODELS[step.model]
        x = "x" if device == "cpu" else f"x.to({device!r})"
        if self._brief.races and device != "cpu":
            # A blocking copy would wait for the forward before, which can hide the race.
            x = f"x.to({device!r}, non_blocking=True)"
        if self._by_own_map[step.model]:
            x = "x.to(input_device(device_map))"
        before = [
            f"x = {syntax.random_tensor(step.action['input'])}",
            Expectation(f"expected = {self.classes.invoke(REFERENCES[step.model], root, 'x')}"),
        ]
        if step.fault == "forward":
            failing = self.classes.invoke(model, root, f"{x}[:, :3]")
            before += ["with suppress(RuntimeError), torch.no_grad():", f"    {failing}  # too narrow"]
        return Written(
            ["with torch.no_grad():", f"    output = {self.classes.invoke(model, root, x)}"], before
        )

    def _update(self, step: Step) -> Written:
        mirror = Mirror(f"{tensor_at(REFERENCES[step.model], step.action['tensor'])}.data.copy_(new)")
        return self._call(step, f"new = {syntax.random_tensor(step.action['value'])}", mirror, value="new")

    def _checkout(self, step: Step) -> Written:
        number = step.action["txn"]
        self._checked_out[number] = tensor_at(REFERENCES[step.model], step.action["tensor"])
        return self._call(step, into=f"transaction_{number}, value_{number}")

    def _edit(self, step: Step) -> Written:
        new = syntax.random_tensor(step.action["value"])
        return Written([], [f"value_{step.action['txn']}.detach().copy_({new})"])

    def _commit(self, step: Step) -> Written:
        number, value = step.action["txn"], step.action["value"]
        new, tensor = "new" if value else f"value_{number}", self._checked_out[number]
        before = [f"new = {syntax.random_tensor(value)}"] if value else []
        before += [Mirror(f"old_{number} = {tensor}.data.clone()"), Mirror(f"{tensor}.data.copy_({new})")]
        return self._call(step, *before, transaction=f"transaction_{number}", value=new)

    def _rollback(self, step: Step) -> Written:
        number = step.action["txn"]
        mirror = [Mirror(f"{self._checked_out[number]}.data.copy_(old_{number})")] * step.writes
        return self._call(step, *mirror, transaction=f"transaction_{number}")

    def _add_tensor(self, step: Step) -> Written:
        role = step.action.get("role", "parameter")
        mirror = syntax.register(REFERENCES[step.model], step.action["tensor"], role, "copy.deepcopy(new)")
        before = f"new = {syntax.new_tensor(step.action['new'], role)}", Mirror(mirror)
        return self._call(step, *before, new="new", persistent=repr(role != "non-persistent"))

    _replace = _add_tensor

    def _delete_tensor(self, step: Step) -> Written:
        path = step.action.get("tensor") or step.action["module"]
        return self._call(step, Mirror(syntax.delete(REFERENCES[step.model], path)))

    _delete_module = _delete_tensor

    def _set_none(self, step: Step) -> Written:
        return self._call(step, Mirror(assign(REFERENCES[step.model], step.action["tensor"], "None")))

    def _add_module(self, step: Step) -> Written:
        mirror = Mirror(assign(REFERENCES[step.model], step.action["module"], "copy.deepcopy(new)"))
        return self._call(step, *tree.build(step.action["tree"], "new", self.classes), mirror, new="new")

    def _add_hook(self, step: Step) -> Written:
        hook, module = f"hook_{step.action['hook']}", module_at(REFERENCES[step.model], step.action["module"])
        mirror = f"{module}.register_forward_pre_hook(lambda _, *inputs: {hook}(*inputs), with_kwargs=True)"
        before = f"{hook} = Shift({step.action['hook']}, {step.action['shift']})"
        return self._call(step, before, Mirror(f"reference_{hook} = {mirror}"), hook=hook)

    def _remove_hook(self, step: Step) -> Written:
        number = step.action["hook"]
        return self._call(step, Mirror(f"reference_hook_{number}.remove()"), number=str(number))

    def _wrap(self, step: Step) -> Written:
        def wrap(root: str) -> str:
            path = step.action["module"]
            wrapped = call(tree.WRAPPERS[step.action["style"]], module_at(root, path))
            return assign(root, path, wrapped) if path else f"{root} = {wrapped}"

        return Written([], [Mirror(wrap(REFERENCES[step.model])), wrap(MODELS[step.model])])

    def _move_module(self, step: Step) -> Written:
        module = module_at(MODELS[step.model], step.action["module"])
        return Written([], [call("move", module, repr(step.action["device"]))])

    def _bind_view(self, step: Step) -> Written:
        def bind(root: str) -> str:
            path, base = step.action["tensor"], tensor_at(root, step.action["of"])
            view = f"{base}.data" + ".t()" * step.action["transposed"]
            if tensors(step.tree)[path]["role"] == "parameter":
                view = call("nn.Parameter", view, f"{base}.requires_grad")
            return assign(root, path, view)

        return Written([], [Mirror(bind(REFERENCES[step.model])), bind(MODELS[step.model])])

    def _set_calls(self, step: Step) -> Written:
        def change(root: str) -> str:
            return f"{module_at(root, step.action['module'])}.calls = {step.action['calls']!r}"

        return Written([], [Mirror(change(REFERENCES[step.model])), change(MODELS[step.model])])

    def _unwrap(self, step: Step) -> Written:
        return self._call(step, Mirror(f"{REFERENCES[step.model]} = unwrapped({REFERENCES[step.model]})"))

    def _load_module(self, step: Step) -> Written:
        self.scopes.append(scope := f"scope_{len(self.scopes) + 1}" if self.scopes else "scope")
        return self._call(step, f"{scope} = contextlib.ExitStack()", opens=scope)

    _keep_loaded = _load_module

    def _exit_scope(self, step: Step) -> Written:
        scope = self.scopes.pop()
        by_error = [f"with suppress(ZeroDivisionError), {scope}:", "    1 / 0"]
        return Written(by_error if step.action["error"] else [f"{scope}.close()"])

    def _load(self, step: Step) -> Written:
        if any(each.op == "add-hook" for each in self._brief.steps[: self._brief.steps.index(step)]):
            raise Unscriptable("a load drops the user's hooks")
        model, reference, slots = MODELS[step.model], REFERENCES[step.model], tensors(step.tree)
        before = [f"{model} = skeleton({reference})"]
        before += [f"{tensor_at(model, name)}.zero_()" for name in slots if slots[name]["role"] == "buffer"]
        own = {name: step.tree["tensors"][slot["tensor"]]["value"]["dtype"] for name, slot in slots.items()}
        casts = {kind for shard in step.shards for name, kind in shard.items() if own.get(name, kind) != kind}
        if casts and not step.action["dtype"]:
            raise Unscriptable("a checkpoint of another dtype, loaded without a cast")
        before += [f"{reference}.to({syntax.dtype(kind)})" for kind in casts]
        folder = self.folder(step.action["checkpoint"], "checkpoint_dir")
        if step.shards:
            writing = [call("write_checkpoint", reference, folder, repr(list(map(list, step.shards))))]
            before += (
                ["if rank == 0:", *syntax.indent(writing), "dist.barrier()"] if self._brief.ranks else writing
            )
        if step.action["dtype"]:
            before.append(Mirror(f"{reference}.to({syntax.dtype(step.action['dtype'])})"))
        return self._call(step, *before, f"checkpoint = checkpoint_in({folder})", checkpoint="checkpoint")
