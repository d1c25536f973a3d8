"""The ways and steps that one adapter has for real models, by name."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from offcheck.adapter import Adapter
from offcheck.contract import Step
from offcheck.inheritance import overridden
from offcheck.models import functions, running, specimen, steps
from offcheck.models.adapted import ways_from_methods
from offcheck.models.generated import kinds
from offcheck.models.generated.compiling import counted_forward
from offcheck.networks.values import DTYPES, decode_map, decode_target
from offcheck.options import chosen_in
from offcheck.ways import Generated, Way
from offcheck.wire import Broken, Json

RUNS = ("forward", "decode", "generate", "execution-device")
READS = ("read-state", "save", "save-pretrained")
RESERVED = (*RUNS, *READS, "remove", "surgery")
AGAIN = "offload_again"
"""The option of `remove` with which the model is then offloaded as before."""
# The methods that `ways_from_methods` calls. An inherited way would pass them by.
_PLACING, _AFTER_PLACING = {"dispatch", "offload", "plan"}, {"read_state", "save", "remove"}
_GIVEN = ("model", "cls", "checkpoint", "dtype", "device", "folder", "blocks", "options", "adapter")
_FOR_STEPS = ("folder", "fresh", "budgets", "options", "lora", "adapter")
_FOR_SAVING = (*_FOR_STEPS, "inputs", "checkpoint")


def takes(way: Way, parameter: str) -> bool:
    return parameter in inspect.signature(way.place).parameters


def placing_of(layout: Json) -> dict[str, Any]:
    """The arguments of `Way.place` that a layout of the protocol gives."""
    placing: dict[str, Any] = {
        "device": layout.get("device", "cpu"),
        "dtype": DTYPES[layout.get("dtype", "f32")],
    }
    if "map" in layout:
        placing["device_map"] = decode_map(layout["map"])
    if "budgets" in layout:
        placing["budgets"] = {decode_target(device): size for device, size in layout["budgets"].items()}
    return placing | {"to": layout.get("to", "cpu"), "options": chosen_in(layout.get("options", ()))}


def split(step: str) -> tuple[str, Json]:
    """The name and the options of a step, as a case has it."""
    name, *words = step.split() or [""]
    return name, chosen_in(words)


def device_for(options: Json, device: str) -> str:
    """Where a step's inputs or its assistant start, for a model that runs on `device`."""
    if "method" in options:
        return device  # Its arguments come from a plain model, which takes them nowhere else.
    other = "cuda:1" if device == "cuda:0" else "cuda:0"
    return {"cpu": "cpu", "other-gpu": other}.get(
        options.get("inputs") or options.get("assistant") or "", device
    )


class Repertoire:
    def __init__(self, adapter: Adapter, operations: Collection[str], listed: Any = None) -> None:
        """`listed` are the ways of `generated_models`, in place of the adapter's `ways`."""
        own = overridden(adapter, "ways" if listed is None else "generated_models")
        listed = () if own & _PLACING else _checked(adapter.ways if listed is None else listed)
        through_methods = not listed or own & _AFTER_PLACING
        ways = (*listed, *(ways_from_methods(operations) if through_methods else ()))
        self.ways: dict[str, Way] = {way.name: way for way in ways}
        self.own = _own_steps(adapter)
        self.library = "diffusers" if "diffusers" in adapter.packages else "transformers"
        """The library whose architectures `type:all` means."""
        self.preloads = not through_methods or "ancestor-hook" in adapter.accepts
        """Whether it can be told to load a block whole."""
        self.compiled = False
        """Whether `step` has given one that compiles, after which a forward counts its compiled blocks."""

    @property
    def loads(self) -> bool:
        return any(takes(way, "checkpoint") for way in self.ways.values())

    def step(self, name: str, way: Way, surgery: str | None, options: Collection[str] = ()) -> Step | None:
        if name == "forward":
            usual = running.train if "training" in options else steps.forward
            return Step(running.call if "method" in options else usual)
        if name in ("decode", "generate"):
            return Step(
                getattr(specimen.library("transformers"), "assist" if "assistant" in options else name)
            )
        if name == "surgery" and surgery:
            return Step(functions.function_at(surgery))
        if name == "remove" and (removal := next((each for each in way.steps if each.name == name), None)):
            return replace(removal, plain=steps.unchanged)
        return next((step for step in way.steps if step.name == name), self.own.get(name))


class GeneratedRepertoire(Repertoire):
    """The same for generated models."""

    def __init__(self, adapter: Adapter, operations: Collection[str], offer: Generated) -> None:
        super().__init__(adapter, operations, offer.ways)
        ways = self.ways.values()
        self.ways = {way.name: replace(way, before=(*way.before, *kinds.BEFORE_ANY_WAY)) for way in ways}
        self.kinds = {kind.name: kind for kind in (*kinds.KINDS, *offer.kinds)}
        self.unpromised = offer.unpromised
        self.preloads &= offer.preloads

    def step(self, name: str, way: Way, surgery: str | None, options: Collection[str] = ()) -> Step | None:
        if name in self.kinds and self.kinds[name].role == "compile":
            self.compiled = True
            return Step(self.kinds[name].function)
        if name == "forward" and self.compiled:
            return Step(counted_forward)
        return next((step for step in way.before if step.name == name), None) or super().step(
            name, way, surgery, options
        )


def for_generated(adapter: Adapter, operations: Collection[str]) -> GeneratedRepertoire | None:
    """None unless the adapter opts in."""
    offer = adapter.generated_models
    if offer is True or isinstance(offer, Mapping):
        offer = Generated({} if offer is True else offer)
    if not offer:
        return None
    if not isinstance(offer, Generated):
        raise Broken("`generated_models` must be True, or a dict of what is not promised")
    if not all(isinstance(each, str) for pair in offer.unpromised.items() for each in pair):
        raise Broken('`generated_models` maps reasons to conditions, as in {"why": "torchao-* disk"}')
    repertoire = GeneratedRepertoire(adapter, operations, offer)
    # A subclass that has withdrawn those methods has not asked for anything.
    if not repertoire.ways and not overridden(adapter, "generated_models") & _PLACING:
        raise Broken("`generated_models` needs an adapter that has `dispatch` or `offload`")
    return repertoire if repertoire.ways else None


def _checked(ways: Any) -> Collection[Way]:
    if not isinstance(ways, Collection) or not all(isinstance(way, Way) for way in ways):
        raise Broken('`ways` must be a list such as `[offcheck.Way("map", load)]`')
    if len({way.name for way in ways}) < len(ways):
        raise Broken("two of the `ways` have one name")
    for way in ways:
        where = [name for name in ("device_map", "budgets", "to") if takes(way, name)][:1]
        try:
            inspect.signature(way.place).bind(**steps.arguments(way.place, dict.fromkeys((*_GIVEN, *where))))
        except TypeError as error:
            raise Broken(
                f"the way `{way.name}` cannot be called ({error}): see `help(offcheck.Way)`"
            ) from None
    return ways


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
        if step.after and step.after.saves:
            raise Broken(f"`{step.after.name}` uses the model up, so `{step.name}` cannot come after it")
        for function in filter(None, (step.take, step.plain)):
            offered = steps.arguments(
                function, dict.fromkeys(_FOR_SAVING if step.saves else _FOR_STEPS), skip=1
            )
            try:
                inspect.signature(function).bind(None, **offered)
            except TypeError:
                raise Broken(
                    f"the step `{step.name}` must take the model, and may take `folder` and `fresh`"
                ) from None
        own[step.name] = step
    return own
