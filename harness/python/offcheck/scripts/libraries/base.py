"""What a script needs to know about a library."""

from collections.abc import Mapping
from dataclasses import dataclass

from offcheck.scripts.brief import Step, Unscriptable, modules
from offcheck.scripts.classes import Classes
from offcheck.scripts.syntax import join, literal, module_at, tensor_at
from offcheck.wire import Json


@dataclass(frozen=True)
class Call:
    """One step, with the expressions for its arguments."""

    step: Step
    model: str
    classes: Classes
    folder: str = ""
    """The offload folder, or the one to save into."""

    @property
    def action(self) -> Json:
        return self.step.action

    @property
    def module(self) -> str:
        return module_at(self.model, self.action["module"])

    @property
    def preload(self) -> list[str]:
        return self.classes.named(self.action["layout"]["preload"])

    def preloads_any(self) -> bool:
        """Whether the module of an offload, or one below it, is of a class to preload."""
        top, classes = self.action["module"], self.action["layout"]["preload"]
        below = (each for path, each in modules(self.step.tree) if f"{path}.".startswith(join(top, "")))
        return any(module["class"] in classes for module in below)


class Library:
    """A subclass has a method for each operation of its adapter, which takes a `Call`.

    Those that answer return one expression, as do those that open a scope. The others return
    statements. A step's new tensor or module is in the variable `new`, a checkpoint's path in
    `checkpoint`, and the map that the library made last in `device_map`.
    """

    name: str
    version: str
    imports: Mapping[str, str]
    """The module that each of its names comes from."""
    helpers: Mapping[str, str]
    """Its own additions to `offcheck.scripts.helpers`."""
    reads_safetensors = True

    def write(self, method: str, call: Call) -> list[str]:
        if not hasattr(self, method):
            raise Unscriptable(f"{self.name} has no call for `{call.step.op}`")
        written: str | list[str] = getattr(self, method)(call)
        return [written] if isinstance(written, str) else written

    def slot(self, model: str, tensor: str) -> str:
        """What is registered under a name, without loading it."""
        return tensor_at(model, tensor)

    def value(self, model: str, tensor: str) -> str:
        """A tensor's value, wherever it rests."""
        return f"value_of({model}, {literal(tensor)})"

    def place(self, model: str, tensor: str) -> str:
        """Where a tensor rests, as a map says it. `None` if it has no value anywhere."""
        return f"rests_on({model}, {literal(tensor)})"
