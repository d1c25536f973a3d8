"""Choosing the drafts of a real model's script, and making one that is too long shorter."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from offcheck.scripts.real import cuts
from offcheck.scripts.real.building import Noise
from offcheck.scripts.real.cuts import Cut, Sketch
from offcheck.scripts.real.drafts import Care, Draft, Drafter, Form
from offcheck.scripts.real.trial import Trial

_FORMS = (Form((Noise, Care)), Form((Care,)), Form(()))


def choose(drafter: Drafter, most_lines: int, module: str | None, trial: Trial) -> list[Draft]:
    """The shortest first. Only one of more lines than that loses anything. `module` is where it raises."""
    drafts = [drafter.draft(form) for form in _FORMS]
    shortest, recipe = drafts[0], drafter.builder.specimen.recipe
    if shortest.lines <= most_lines:
        return [*dict.fromkeys(drafts)]
    form = _FORMS[0]
    for shorter in drafter.builder.shorter(drafter.placing, module):
        if (draft := drafter.draft(replace(form, shorter=shorter))).lines < shortest.lines:
            shortest, form = draft, replace(form, shorter=shorter)
        if shortest.lines <= most_lines:
            break
    drafts.insert(0, shortest)
    if shortest.lines > most_lines and recipe.library == "diffusers" and not recipe.weights:
        # The tries are forks of this process, which has taken the steps.
        torch.set_grad_enabled(True)
        gc.collect()
        gc.freeze()
        shown = (each for each in (form, _FORMS[1]) if trial.shows(drafter.draft(each)))
        if first := next(shown, None):
            drafts.insert(0, _Cutter(drafter, first, most_lines, trial).shortest())
    return [*dict.fromkeys(drafts)]


class _Cutter:
    """Makes each cut after which the script still shows its bug, until it is short enough."""

    def __init__(self, drafter: Drafter, form: Form, most_lines: int, trial: Trial) -> None:
        self._drafter, self._form, self._most_lines, self._trial = drafter, form, most_lines, trial
        recipe = drafter.builder.specimen.recipe
        self._sketch = Sketch(recipe.architecture, recipe.config, recipe.inputs)
        self._best = drafter.draft(form)

    def shortest(self) -> Draft:
        for kind in cuts.KINDS:
            if not self._is_done:
                for together in kind(self._sketch, self._drafter.breach.is_an_error):
                    self._make(together, lambda draft: len(draft.text))
        return self._best

    @property
    def _is_done(self) -> bool:
        return self._best.lines <= self._most_lines or self._trial.is_over

    def _make(self, together: Sequence[Cut], size: Callable[[Draft], int]) -> None:
        """All at once if that lessens the `size`, or else each half that saves a line."""
        if self._is_done:
            return
        sketch = self._sketch
        for cut in together:
            sketch = cut(sketch)
        if size(draft := self._draft(sketch)) >= size(self._best):
            return
        if self._trial.shows(draft):
            self._sketch, self._best = sketch, draft
        elif half := len(together) // 2:
            for each in (together[:half], together[half:]):
                self._make(each, lambda draft: draft.lines)

    def _draft(self, sketch: Sketch) -> Draft:
        builder = self._drafter.builder
        evaluates = sketch.evaluates and not (sketch.saves and builder.specimen.checkpoint)
        shorter = {
            "original": f"original = {builder.of_diffusers(sketch.config, evaluates)}",
            "inputs": builder.inputs_from(sketch.inputs, self._drafter.placing),
        }
        return self._drafter.draft(Form(self._form.without, {**self._form.shorter, **shorter}, sketch.saves))
