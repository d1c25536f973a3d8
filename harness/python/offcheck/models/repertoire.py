"""The ways and steps that one adapter has for real models, by name."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from offcheck.adapter import Adapter
from offcheck.contract import Step
from offcheck.models import functions, specimen, steps
from offcheck.models.adapted import ways_from_methods
from offcheck.models.generated import kinds
from offcheck.models.generated.compiling import counted_forward
from offcheck.models.ways import Way
from offcheck.wire import Broken

RUNS = ("forward", "decode", "generate", "execution-device")
READS = ("read-state", "save", "save-pretrained")
RESERVED = (*RUNS, *READS, "remove", "surgery")


def takes(way: Way, parameter: str) -> bool:
    return parameter in inspect.signature(way.place).parameters


class Repertoire:
    def __init__(self, adapter: Adapter, operations: Collection[str]) -> None:
        # A subclass that has its own way to place a model is tested through that.
        inherited = getattr(adapter, "_ways", None)
        owner: Any = next((cls for cls in type(adapter).__mro__ if "_ways" in vars(cls)), Adapter)
        placing = ("dispatch", "offload", "plan")
        departs = any(getattr(type(adapter), name) is not getattr(owner, name) for name in placing)
        ways = ways_from_methods(operations) if inherited is None or departs else inherited
        self.ways: dict[str, Way] = {way.name: way for way in ways}
        self.own = _own_steps(adapter)
        self.library = "diffusers" if "diffusers" in adapter.packages else "transformers"
        """The library whose architectures `type:all` means."""
        self.preloads = inherited is not None or "ancestor-hook" in adapter.accepts
        """Whether it can be told to load a block whole."""
        self.compiled = False
        """Whether `step` has given one that compiles, after which a forward counts its compiled blocks."""

    def step(self, name: str, way: Way, surgery: str | None) -> Step | None:
        if name == "forward":
            return Step(steps.forward)
        if name in ("decode", "generate"):
            return Step(getattr(specimen.library("transformers"), name))
        if name == "surgery" and surgery:
            return Step(functions.function_at(surgery))
        if name == "remove" and (removal := next((each for each in way.steps if each.name == name), None)):
            return replace(removal, plain=steps.unchanged)
        return next((step for step in way.steps if step.name == name), self.own.get(name))


class GeneratedRepertoire(Repertoire):
    """The same for generated models."""

    def __init__(self, adapter: Adapter, operations: Collection[str], offer: kinds.Generated) -> None:
        super().__init__(adapter, operations)
        ways = offer.ways or ways_from_methods(operations)
        self.ways = {way.name: replace(way, before=(*way.before, *kinds.BEFORE_ANY_WAY)) for way in ways}
        self.kinds = {kind.name: kind for kind in (*kinds.KINDS, *offer.kinds)}
        self.unpromised = offer.unpromised
        self.preloads &= offer.preloads

    def step(self, name: str, way: Way, surgery: str | None) -> Step | None:
        if name in self.kinds and self.kinds[name].role == "compile":
            self.compiled = True
            return Step(self.kinds[name].function)
        if name == "forward" and self.compiled:
            return Step(counted_forward)
        return next((step for step in way.before if step.name == name), None) or super().step(
            name, way, surgery
        )


def for_generated(adapter: Adapter, operations: Collection[str]) -> GeneratedRepertoire | None:
    """None unless the adapter opts in. A subclass follows a built-in one if it places models as that does."""
    offer = getattr(adapter, "generated_models", False)
    if isinstance(offer, kinds.Generated):
        owner = next(cls for cls in type(adapter).__mro__ if "generated_models" in vars(cls))
        used = ("dispatch", "offload", "remove", "read_state", "save", "stored")
        if any(getattr(type(adapter), name) is not getattr(owner, name) for name in used):
            return None
    elif offer is True or isinstance(offer, Mapping):
        offer = kinds.Generated({} if offer is True else offer)
        if not all(isinstance(each, str) for pair in offer.unpromised.items() for each in pair):
            raise Broken('`generated_models` maps reasons to conditions, as in {"why": "torchao-* disk"}')
    elif offer:
        raise Broken("`generated_models` must be True, or a dict of what is not promised")
    else:
        return None
    repertoire = GeneratedRepertoire(adapter, operations, offer)
    if not repertoire.ways:
        raise Broken("`generated_models` needs an adapter that has `dispatch` or `offload`")
    return repertoire


def _own_steps(adapter: Adapter) -> dict[str, Step]:
    listed: Any = adapter.own_steps
    if not isinstance(listed, Collection) or not all(isinstance(step, Step) for step in listed):
        raise Broken("`own_steps` must be a list such as `[offcheck.Step(prune)]`")
    own: dict[str, Step] = {}
    for step in listed:
        if not inspect.isfunction(step.take) or not step.take.__name__.isidentifier():
            raise Broken(f"a step is named after its function, so write {step.take!r} with `def`")
        if step.name in (*RESERVED, *own):
            raise Broken(f"there is already a step `{step.name}`: give the function another name")
        if step.after and step.after.name not in own:
            raise Broken(
                f"`{step.name}` comes after `{step.after.name}`, so `own_steps` must list that first"
            )
        for function in filter(None, (step.take, step.plain)):
            offered = steps.arguments(function, dict.fromkeys(("folder", "fresh", "budgets")), skip=1)
            try:
                inspect.signature(function).bind(None, **offered)
            except TypeError:
                raise Broken(
                    f"the step `{step.name}` must take the model, and may take `folder` and `fresh`"
                ) from None
        own[step.name] = step
    return own
