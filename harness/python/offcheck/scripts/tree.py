"""The statements that build a module tree."""

from offcheck.networks.build import CONTAINERS
from offcheck.scripts import syntax
from offcheck.scripts.brief import Unscriptable, tensors
from offcheck.scripts.classes import LAYERS, Classes
from offcheck.scripts.syntax import assign, call, join, module_at, register, tensor_at
from offcheck.wire import Json

WRAPPERS = {"data-parallel": "data_parallel", "compiled": "compiled"}


def build(tree: Json, variable: str, classes: Classes) -> list[str]:
    """Statements that leave the tree, on the CPU, in a variable."""
    builder = _Builder(tree, variable, classes)
    builder.module("", 0)
    return builder.lines


def move(tree: Json, variable: str, device: str) -> list[str]:
    """Statements that take the tree to a device with its ties: `to` gives each buffer a copy of its own."""
    if device == "cpu":
        return []
    lines, first = [f"{variable}.to({device!r})"], dict[int, tuple[str, Json]]()
    for name, slot in tensors(tree).items():
        other, its_slot = first.setdefault(slot["tensor"], (name, slot))
        if its_slot is not slot and slot["role"] != "parameter":
            lines.append(assign(variable, name, tensor_at(variable, other)))
    return lines


class _Builder:
    def __init__(self, tree: Json, variable: str, classes: Classes) -> None:
        self.lines: list[str] = []
        self._tree, self._root, self._classes = tree, variable, classes
        self._module_paths: dict[int, str] = {}
        self._tensor_paths: dict[int, str] = {}

    def module(self, path: str, index: int | None) -> None:
        created: list[tuple[str, Json]] = []
        value = self._create(path, index, created)
        parent, name = syntax.split(path)
        if not path:
            self.lines.append(f"{self._root} = {value}")
        elif value == "None" or not name.isidentifier():
            self.lines.append(f"{module_at(self._root, parent)}.add_module({name!r}, {value})")
        else:
            self.lines.append(assign(self._root, path, value))
        for at, module in created:
            for slot in module["slots"]:
                self._slot(at, module, slot)
            for child in module["children"]:
                self.module(join(at, child["name"]), child["module"])

    def _create(self, path: str, index: int | None, created: list[tuple[str, Json]]) -> str:
        """An expression for the module. One that is new, and so still empty, is added to `created`."""
        if index is None:
            return "None"
        if index in self._module_paths:
            return module_at(self._root, self._module_paths[index])
        self._module_paths[index] = path
        module = self._tree["modules"][index]
        kind = module["kind"]
        if kind == "graph":
            raise Unscriptable("a traced graph")
        if kind in WRAPPERS:
            (child,) = module["children"]
            return call(WRAPPERS[kind], self._create(join(path, child["name"]), child["module"], created))
        created.append((path, module))
        if kind in LAYERS:
            return self._layer(module)
        container = CONTAINERS.get(kind)
        return call(f"nn.{container.__name__}" if container else self._classes.name_of(module))

    def _layer(self, module: Json) -> str:
        own = {slot["name"]: slot for slot in module["slots"] if _comes_with(module, slot)}
        dtypes = [self._tree["tensors"][slot["tensor"]]["value"]["dtype"] for slot in own.values()]
        return call(
            self._classes.name_of(module),
            "8, 8, 1" if module["kind"] == "conv1d" else "8, 8",
            bias=None if "bias" in own or module["kind"] == "embedding" else "False",
            dtype=syntax.dtype_option(dtypes[0]) if dtypes else None,
        )

    def _slot(self, at: str, module: Json, slot: Json) -> None:
        path, index, role = join(at, slot["name"]), slot["tensor"], slot["role"]
        if index is None:
            if not _is_built_in(module, slot):
                self.lines.append(register(self._root, path, role, "None"))
            return
        spec, first = self._tree["tensors"][index], self._tensor_paths.setdefault(index, path)
        if first == path and _comes_with(module, slot) and spec["contiguous"]:
            if not spec["requires_grad"]:
                self.lines.append(f"{tensor_at(self._root, path)}.requires_grad_(False)")
            return
        value = syntax.new_tensor(spec, role) if first == path else tensor_at(self._root, first)
        if module["kind"] == "parameter-list":
            self.lines.append(f"{module_at(self._root, at)}.append({value})")
            return
        if _is_built_in(module, slot) and role != "parameter":
            self.lines.append(syntax.delete(self._root, path))
        self.lines.append(register(self._root, path, role, value))


def _is_built_in(module: Json, slot: Json) -> bool:
    """Whether the constructor of a layer registers this name."""
    names = ("weight",) if module["kind"] == "embedding" else ("weight", "bias")
    return module["kind"] in LAYERS and slot["name"] in names


def _comes_with(module: Json, slot: Json) -> bool:
    return _is_built_in(module, slot) and slot["role"] == "parameter" and slot["tensor"] is not None
