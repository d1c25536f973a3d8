"""llm-compressor's step as its own examples write it. A recording would name the adapter's objects."""

import re
from collections.abc import Callable
from importlib import import_module
from typing import Any

from torch.utils.data import DataLoader

from offcheck.contract import Checkpoint
from offcheck.scripts.real import checks
from offcheck.scripts.real.literals import keywords, literal
from offcheck.scripts.syntax import call
from offcheck.wire import Json

_ADAPTER = "offcheck.adapters.llm_compressor"
_OF_SAVING = ("save_compressed", "max_shard_size")


def is_the_step(function: Any) -> bool:
    return getattr(function, "__module__", None) == f"{_ADAPTER}.compressing"


class Oneshot:
    def __init__(self, name: Callable[[Any], str], side: str, model: Any, options: Json) -> None:
        """`model` is the variable `side` before the step. `name` names a function or a class."""
        self._name, self._side, self._options = name, side, options
        self._recipes, self._step = (import_module(f"{_ADAPTER}.{it}") for it in ("recipes", "compressing"))
        self._modules = [path for path, _ in model.named_modules()]
        scheme = self._recipes.scheme_of(options)
        fits = scheme and self._recipes.fitted(scheme, [], model) == self._recipes.preset_name_to_scheme(
            scheme, []
        )
        self._preset = scheme if fits else None
        recipe = [self._modifier(each) for each in self._recipes.recipe_of(model, options)]
        self._calls = [
            self._oneshot(it) for it in ([[it] for it in recipe] if "one_by_one" in options else [recipe])
        ]
        # The reference stays where it is.
        if "dispatch" in options and side == "model":
            dispatch = f"{name(self._step.dev)}.dispatch_for_generation"
            self._calls += [f"{dispatch}(model)", "model(**inputs)"]
        self._saves = True

    def statements(self, into: str) -> list[str]:
        """The variable `into` gets the folder. The calls are one statement, as any of them may raise."""
        saving = keywords({key: self._options[key] for key in _OF_SAVING if key in self._options})
        folders = [*["tempfile.mkdtemp()"] * ("save_twice" in self._options), into or "tempfile.mkdtemp()"]
        saves = [call(f"{self._side}.save_pretrained", *filter(None, (it, saving))) for it in folders]
        calls = "\n".join([*self._calls, *saves * self._saves])
        return [f"{into} = tempfile.mkdtemp()", calls] if into and self._saves else [calls]

    def drift(self, saved: Checkpoint, found: Json, loads: Callable[[str], str]) -> list[str]:
        """Checks the output that `saved.drift` has `found`. `loads` gives the plain model of a folder."""
        lines = [f"source = {loads('checkpoint')}"]
        if self._options["transform"].startswith("spinquant"):
            lines += [
                "weight = source.get_input_embeddings().weight  # SpinQuant is documented to centre it",
                "source.get_input_embeddings().weight = nn.Parameter(weight - weight.mean(-1, keepdim=True))",
            ]
        lookup = "".join(f"[{it}]" if it.isdigit() else f".{it}" for it in found["name"].split("."))
        lines.append(f"wanted = source(**inputs){lookup}")
        if saved.outputs is None:
            lines.append(f"got = {loads('got')}(**inputs){lookup}")
        else:
            self._saves = False
            off = self._name(self._step.DisableQuantization)
            lines.append(f"with {off}(model):\n    got = model(**inputs){lookup}.to(wanted.device)")
        gap, message = "(got - wanted).abs().median()", f"the transform changes {found['name']} by"
        return [*lines, *checks.bug_if(f"not {gap} <= {found['margin']:.2g}", message, gap)]

    def _oneshot(self, recipe: list[str]) -> str:
        given = {key: value for key, value in self._options.items() if key in self._step.ARGUMENTS}
        has_data = given.get("pipeline") != "datafree" and (given or self._recipes.needs_data(self._options))
        return call(
            self._name(import_module("llmcompressor").oneshot),
            f"model={self._side}",
            f"recipe=[{', '.join(recipe)}]",
            *(f"{key}={literal(value)}" for key, value in given.items()),
            dataset=f"{self._name(DataLoader)}([inputs], batch_size=None)" if has_data else None,
            processor="object()",
        )

    def _modifier(self, modifier: Any) -> str:
        given = modifier.model_dump(mode="json", exclude_unset=True, exclude_defaults=True)
        given.pop("requires_calibration_data", None)  # It works that out itself.
        if self._preset and given.get("config_groups", {}).keys() == {"layers"}:
            given = {
                "targets": given.pop("config_groups")["layers"]["targets"],
                "scheme": self._preset,
            } | given
        if "ignore" in given:
            given["ignore"] = [each for each in given["ignore"] if self._matches(each)]
        return f"{self._name(type(modifier))}({keywords(given)})"

    def _matches(self, pattern: str) -> bool:
        return not pattern.startswith("re:") or any(re.match(pattern[3:], path) for path in self._modules)
