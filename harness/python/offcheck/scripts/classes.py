"""The module classes of a script. torch's own serve wherever they can."""

import re

from offcheck.networks.modules import TENSOR_MARK
from offcheck.scripts import syntax
from offcheck.scripts.brief import Brief, Unscriptable, modules
from offcheck.scripts.syntax import indent, join
from offcheck.wire import Json

LAYERS = {"linear": "Linear", "embedding": "Embedding", "conv1d": "Conv1d"}
_LAYER_FORWARDS = {
    "linear": "super().forward(x)",
    "embedding": "super().forward(x.long() % 8).sum(1)",
    "conv1d": "super().forward(x.unsqueeze(-1)).squeeze(-1)",
}
_PACKED = {
    "tensor": "{}",
    "tuple": "({},)",
    "list": "[{}]",
    "dict": "{{'x': {}}}",
    "namedtuple": "Packed({})",
    "defaultdict": "collections.defaultdict(list, x={})",
}
_COLLECTIONS = ("module-list", "module-dict")

_Work = dict[tuple[str, int], str]
"""What a forward does: for the path of each tensor or child that it uses, and each use, a statement."""


class Classes:
    def __init__(self, brief: Brief, watched: int | None) -> None:
        """The module with the id `watched` notes what its forward is given."""
        self._watched = watched
        self._trees = [step.tree for step in brief.steps if step.op == "forward"]
        programs = [module["program"] for tree in self._trees for module in tree["modules"]]
        self.use_containers = any(program["io"] != "tensor" for program in programs)
        self._names: dict[tuple[str, str, tuple[str, ...]], str] = {}

    def name_of(self, module: Json) -> str:
        """The class of a layer or block, which is defined if torch has none that will do."""
        kind = module["kind"]
        base, forward = f"nn.{LAYERS.get(kind, 'Module')}", self._forward(module)
        if kind in LAYERS and forward in ([], [f"return {_LAYER_FORWARDS['linear']}"]):
            return base
        key = (module["class"], base, tuple(forward))
        if key not in self._names:
            stem = re.sub(r"\W|^(?=\d)", "_", module["class"])
            number = sum(other == module["class"] for other, _, _ in self._names)
            self._names[key] = f"{stem}{number + 1}" if number else stem
        return self._names[key]

    def named(self, classes: list[str]) -> list[str]:
        """The script's names for classes of the case. Modules of one class can differ in their forward."""
        ours = [name for (original, _, _), name in self._names.items() if original in classes]
        return list(dict.fromkeys([*classes, *ours]))

    def definitions(self) -> list[str]:
        def define(name: str, base: str, forward: tuple[str, ...]) -> str:
            body = ["def forward(self, x):", *indent(list(forward))] if forward else ["pass"]
            return "\n".join([f"class {name}({base}):", *indent(body)])

        return [define(name, base, forward) for (_, base, forward), name in self._names.items()]

    def invoke(self, callee: str, module: Json, x: str) -> str:
        """A call of a module, with its input packed and passed as it asks."""
        program = module["program"]
        packed = _PACKED[program["io"]].format(x)
        if not program["keyword"]:
            return f"{callee}({packed})"
        return f"{callee}({'input' if self.name_of(module) == 'nn.Linear' else 'x'}={packed})"

    def _forward(self, module: Json) -> list[str]:
        """A block whose calls are changed between forwards gets a branch for each later list of them."""
        versions: dict[str, list[_Work]] = {}
        for tree in self._trees:
            for _, each in modules(tree):
                if each["id"] == module["id"]:
                    versions.setdefault(repr(each["program"]["calls"]), []).append(self._work(tree, each))
        if not versions:
            return []
        (_, first), *later = versions.items()
        lines = []
        for calls, works in later:
            lines += [f"if getattr(self, 'calls', None) == {calls}:", *indent(self._body(module, works))]
        return [*lines, *self._body(module, first)]

    def _body(self, module: Json, versions: list[_Work]) -> list[str]:
        lines = []
        if module["id"] == self._watched:
            tensor = "unpack(x)" if self.use_containers else "x"
            lines.append(f"self.input_type, self.input_device = type(x), {tensor}.device")
        if self.use_containers:
            lines.append("x = unpack(x)")
        for use, statement in {use: line for work in versions for use, line in work.items()}.items():
            if all(use in work for work in versions):
                lines.append(statement)
            else:
                lines += [f"if has(self, {use[0]!r}):", *indent([statement])]
        result = _LAYER_FORWARDS.get(module["kind"], "x")
        if result == "x" and lines and lines[-1].startswith("x = "):
            result = lines.pop().removeprefix("x = ")
        packed = _PACKED[module["program"]["io"]].format
        if not module["program"]["reentrant"]:
            return [*lines, f"return {packed(result)}"]
        again = f"self({'x=' * module['program']['keyword']}{packed('x')})"
        toggle = "self.again = not getattr(self, 'again', False)"
        return [*lines, f"x = {result}", toggle, f"return {again} if self.again else {packed('x')}"]

    def _work(self, tree: Json, module: Json) -> _Work:
        program = module["program"]
        folded = [slot["name"] for slot in module["slots"] if slot["folded"] and slot["tensor"] is not None]
        uses = [(name, f"x = x + {_total(name)}.to(x.dtype)") for name in folded]
        uses += [(path, f"x = x + {_total(path)}.to(x)") for path in program["reads"]]
        calls = _children(module) if program["calls"] is None else program["calls"]
        for entry in calls if module["kind"] == "block" else ():
            if entry.startswith(TENSOR_MARK) and entry[1:] in folded:
                uses.append((entry[1:], f"x = x + {_total(entry[1:])}.to(x)"))
            for path, callee in _callees(tree, module, [entry]):
                y = self.invoke(syntax.module_at("self", path), callee, "x")
                y = f"unpack({y})" if self.use_containers else y
                uses.append((path, f"x = residual(x, {y})" if program["residual"] else f"x = {y}"))
        paths = [path for path, _ in uses]
        return {(path, paths[:index].count(path)): line for index, (path, line) in enumerate(uses)}


def _total(path: str) -> str:
    # With one dimension, since torch lets a scalar on the CPU join a tensor on any device.
    return f"{syntax.tensor_at('self', path)}.float().sum().view(1)"


def _children(module: Json) -> list[str]:
    return [child["name"] for child in module["children"]]


def _callees(tree: Json, module: Json, names: list[str]) -> list[tuple[str, Json]]:
    found, below = [], dict(modules(tree, module))
    for name in names:
        if (child := below.get(name)) is None:
            continue
        if child["kind"] == "graph":
            raise Unscriptable("a traced graph")
        if child["kind"] in _COLLECTIONS:
            found += [(join(name, path), callee) for path, callee in _callees(tree, child, _children(child))]
        elif child["kind"] != "parameter-list":
            found.append((name, child))
    return found
