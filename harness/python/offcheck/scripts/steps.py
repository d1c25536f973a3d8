"""The statements of each step: what the user does, the library's call, and the same on the reference."""

from dataclasses import dataclass, field

from offcheck.scripts import syntax, tree
from offcheck.scripts.brief import Brief, Step, Unscriptable, tensors
from offcheck.scripts.classes import Classes
from offcheck.scripts.libraries.base import Call, Library
from offcheck.scripts.syntax import assign, call, literal, module_at, tensor_at

MODELS = ("model", "other")
REFERENCES = ("reference", "other_reference")
_ANSWERS = {
    "plan": "device_map",
    "infer_map": "device_map",
    "usable_device": "answer",
    "is_offloaded": "answer",
    "read_state": "state",
}


class Mirror(str):
    """A statement that keeps the reference in step. It is left out if no check needs a reference."""


class Expectation(Mirror):
    """The forward of the reference. Only the last can be needed."""


@dataclass
class Written:
    """One step."""

    calls: list[str]
    """The part in which the library runs."""
    before: list[str] = field(default_factory=list)


class Steps:
    """Writes steps in order. An operation that is more than the library's call has a method here."""

    def __init__(self, brief: Brief, library: Library, classes: Classes) -> None:
        self._brief, self._library, self.classes = brief, library, classes
        self.folders: dict[str, str] = {}
        """The variable for each folder of the case."""
        self.scopes: list[str] = []
        self._by_own_map = [False, False]

    def write(self, step: Step) -> Written:
        method = step.op.replace("-", "_")
        if step.op in ("dispatch", "load", "remove") and not step.refused:
            self._by_own_map[step.model] = step.own_map
        layout = step.action.get("layout")
        folder = self.folder(layout["folder"], "offload_dir") if layout else ""
        it = Call(step, MODELS[step.model], self.classes, folder)
        if method in _ANSWERS:
            return Written([f"{_ANSWERS[method]} = {self._library.write(method, it)[0]}"])
        if not hasattr(self, f"_{method}"):
            return Written(self._library.write(method, it))
        written: Written = getattr(self, f"_{method}")(it, REFERENCES[step.model])
        return written

    def folder(self, path: str, stem: str) -> str:
        number = sum(name.startswith(stem) for name in self.folders.values())
        return self.folders.setdefault(path, f"{stem}_{number + 1}" if number else stem)

    def start(self, number: int, building: list[str]) -> list[str]:
        """Follows the statements that build a model."""
        model = MODELS[number]
        mirror = Mirror(f"{REFERENCES[number]} = copy.deepcopy({model})  # never offloaded")
        return [*building, mirror, *tree.move(self._brief.tree, model, self._brief.device)]

    def _edit(self, it: Call, *before: str) -> Written:
        return Written(self._library.write(it.step.op.replace("-", "_"), it), list(before))

    def _build(self, it: Call, reference: str) -> Written:
        return Written([], self.start(1, [f"{it.model} = build()"]))

    def _copy(self, it: Call, reference: str) -> Written:
        mirror = Mirror(f"{reference} = copy.deepcopy({REFERENCES[0]})")
        return Written([f"{it.model} = copy.deepcopy({MODELS[0]})"], [mirror])

    def _forward(self, it: Call, reference: str) -> Written:
        root, device = it.step.tree["modules"][0], it.action["device"]
        x = "x" if device == "cpu" else f"x.to({literal(device)})"
        if self._by_own_map[it.step.model]:
            x = "x.to(input_device(device_map))"
        before = [
            f"x = {syntax.random_tensor(it.action['input'])}",
            Expectation(f"expected = {self.classes.invoke(reference, root, 'x')}"),
        ]
        if it.step.fault == "forward":
            failing = self.classes.invoke(it.model, root, f"{x}[:, :3]")
            before += [
                "with contextlib.suppress(RuntimeError), torch.no_grad():",
                f"    {failing}  # too narrow",
            ]
        return Written(
            ["with torch.no_grad():", f"    output = {self.classes.invoke(it.model, root, x)}"], before
        )

    def _update(self, it: Call, reference: str) -> Written:
        mirror = Mirror(f"{tensor_at(reference, it.action['tensor'])}.data.copy_(new)")
        return self._edit(it, f"new = {syntax.random_tensor(it.action['value'])}", mirror)

    def _replace(self, it: Call, reference: str) -> Written:
        return self._add_tensor(it, reference)

    def _add_tensor(self, it: Call, reference: str) -> Written:
        path, role = it.action["tensor"], it.action.get("role", "parameter")
        mirror = Mirror(syntax.register(reference, path, role, "copy.deepcopy(new)"))
        device = it.step.plain.get(syntax.split(path)[0], "cpu")
        moved = [] if device == "cpu" else [f"new.data = new.data.to({literal(device)})"]
        return self._edit(it, f"new = {syntax.new_tensor(it.action['new'], role)}", mirror, *moved)

    def _delete_tensor(self, it: Call, reference: str) -> Written:
        return self._edit(it, Mirror(syntax.delete(reference, it.action["tensor"])))

    def _set_none(self, it: Call, reference: str) -> Written:
        return self._edit(it, Mirror(assign(reference, it.action["tensor"], "None")))

    def _add_module(self, it: Call, reference: str) -> Written:
        path, new = it.action["module"], it.action["tree"]
        moved = tree.move(new, "new", it.step.plain.get(syntax.split(path)[0], "cpu"))
        mirror = Mirror(assign(reference, path, "copy.deepcopy(new)"))
        return self._edit(it, *tree.build(new, "new", self.classes), mirror, *moved)

    def _delete_module(self, it: Call, reference: str) -> Written:
        return self._edit(it, Mirror(syntax.delete(reference, it.action["module"])))

    def _add_hook(self, it: Call, reference: str) -> Written:
        hook = f"lambda _, *inputs: shifted({it.action['shift']}, *inputs), with_kwargs=True"
        module = module_at(reference, it.action["module"])
        return self._edit(
            it, Mirror(f"hook_{it.action['hook']} = {module}.register_forward_pre_hook({hook})")
        )

    def _remove_hook(self, it: Call, reference: str) -> Written:
        return self._edit(it, Mirror(f"hook_{it.action['hook']}.remove()"))

    def _wrap(self, it: Call, reference: str) -> Written:
        def wrap(root: str) -> str:
            path = it.action["module"]
            wrapped = call(tree.WRAPPERS[it.action["style"]], module_at(root, path))
            return assign(root, path, wrapped) if path else f"{root} = {wrapped}"

        return Written([], [Mirror(wrap(reference)), wrap(it.model)])

    def _unwrap(self, it: Call, reference: str) -> Written:
        return self._edit(it, Mirror(f"{reference} = unwrapped({reference})"))

    def _load_module(self, it: Call, reference: str) -> Written:
        scope = f"scope_{len(self.scopes) + 1}" if self.scopes else "scope"
        self.scopes.append(scope)
        (context,) = self._edit(it).calls
        return Written([f"{scope}.enter_context({context})"], [f"{scope} = contextlib.ExitStack()"])

    _keep_loaded = _load_module

    def _exit_scope(self, it: Call, reference: str) -> Written:
        scope = self.scopes.pop()
        if not it.action["error"]:
            return Written([f"{scope}.close()"])
        return Written([f"with contextlib.suppress(ZeroDivisionError), {scope}:", "    1 / 0"])

    def _save(self, it: Call, reference: str) -> Written:
        return self._edit(Call(it.step, it.model, it.classes, self.folder(it.action["folder"], "saved_dir")))

    def _load(self, it: Call, reference: str) -> Written:
        if any(step.op == "add-hook" for step in self._brief.steps[: self._brief.steps.index(it.step)]):
            raise Unscriptable("a load drops the user's hooks")
        buffers = [name for name, slot in tensors(it.step.tree).items() if slot["role"] == "buffer"]
        before = [f"{it.model} = skeleton({reference})"]
        before += [f"{tensor_at(it.model, name)}.zero_()" for name in buffers]
        folder = self.folder(it.action["checkpoint"], "checkpoint_dir")
        before += self._checkpoint(it, reference, folder) if it.step.shards else [f"checkpoint = {folder}"]
        if it.action["dtype"]:
            before.append(Mirror(f"{reference}.to({syntax.dtype(it.action['dtype'])})"))
        return self._edit(it, *before)

    def _checkpoint(self, it: Call, reference: str, folder: str) -> list[str]:
        """Saves the reference under the names, in the dtypes and in the files that the case has."""
        slots, lines = tensors(it.step.tree), []
        own = {
            name: it.step.tree["tensors"][slot["tensor"]]["value"]["dtype"] for name, slot in slots.items()
        }
        cast = {
            kind for shard in it.step.shards for name, kind in shard.items() if own.get(name, kind) != kind
        }
        if cast and not it.action["dtype"]:
            raise Unscriptable("a checkpoint of another dtype, loaded without a cast")
        lines += [f"{reference}.to({syntax.dtype(kind)})" for kind in cast]
        lines.append(
            f"weights = {{name: t.contiguous().clone() for name, t in {reference}.state_dict().items()}}"
        )
        save, suffix = (
            ("save_file", ".safetensors") if self._library.reads_safetensors else ("torch.save", ".bin")
        )
        names = [name for shard in it.step.shards for name in shard]
        lines += [f"weights[{literal(name)}] = torch.randn(8)" for name in names if name not in slots]
        if len(it.step.shards) == 1:
            left_out = [name for name, slot in slots.items() if slot["role"] != "non-persistent"]
            lines += [f"del weights[{literal(name)}]" for name in left_out if name not in names]
            return [
                *lines,
                f'checkpoint = {folder} + "/model{suffix}"',
                f"{save}(weights, checkpoint{_FORMAT[save]})",
            ]
        files = {f"{number}{suffix}": list(shard) for number, shard in enumerate(it.step.shards, 1)}
        return [
            *lines,
            f"shards = {literal(files)}",
            "for file, names in shards.items():",
            f'    {save}({{name: weights[name] for name in names}}, f"{{{folder}}}/{{file}}"{_FORMAT[save]})',
            f'checkpoint = {folder} + "/model{suffix}.index.json"',
            'with open(checkpoint, "w") as index:',
            '    json.dump({"weight_map": {name: file for file in shards for name in shards[file]}}, index)',
        ]


_FORMAT = {"save_file": ', {"format": "pt"}', "torch.save": ""}
