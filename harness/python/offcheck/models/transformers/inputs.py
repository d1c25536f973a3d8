"""Finds inputs with which a model runs, and which reach as many of its parts as they can."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from offcheck.models.recipe import make_inputs
from offcheck.models.transformers.guesses import TEXT, Guesses, tensor
from offcheck.models.transformers.unusual import unusual_form
from offcheck.wire import Json

PLACEHOLDERS = {
    "image": ("image_token_id", "image_token_index", "image_patch_id", "img_context_token_id"),
    "video": ("video_token_id", "video_token_index"),
    "audio": ("audio_token_id", "audio_token_index"),
}
MOST_PLACEHOLDERS = 4096


@dataclass(frozen=True)
class Found:
    inputs: Json
    failure: Exception | None = None
    """Why images or sound that the model takes had to be left out."""


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(each)


def check(model: Any, inputs: Json) -> None:
    output = [each for each in tensors_in(model(**make_inputs(inputs))) if each.numel()]
    # Infinities stand for masked positions in some outputs.
    if not output or any(each.isnan().any() for each in output) or not output[0].isfinite().any():
        raise ValueError("the output is empty or not finite")


def find_inputs(model: Any) -> Found:
    """Raises the most telling error if nothing runs."""
    guesses = Guesses(model)
    errors: list[Exception] = []

    def runs(inputs: Json) -> bool:
        try:
            check(model, inputs)
        except Exception as error:
            # Its frames would keep the model and the activations alive.
            errors.append(error.with_traceback(None))
            return False
        return True

    forms = {"image": [*guesses.images()], "video": [*guesses.videos()], "audio": [*guesses.sounds()]}
    if unusual := unusual_form(guesses):
        forms["image"].insert(0, unusual)
        if any(name.endswith("input_features") for name in unusual):
            forms["audio"].clear()
    media: Json = {}
    marks: list[tuple[str, int]] = []
    failure = None
    for kind, options in forms.items():
        if not options:
            continue
        before = len(errors)
        tries = (
            (media | form, [*marks, *_marks(guesses, kind, token, count)])
            for form in options
            for token, count in _placeholders(model, guesses, kind, form, errors)
        )
        if worked := next((each for each in tries if runs(_with_text(guesses, *each))), None):
            media, marks = worked
        else:
            failure = failure or errors[before]
    if media:
        return Found(_with_text(guesses, media, marks), failure)
    plain = _with_text(guesses, {}, [])
    for inputs in (plain, plain | guesses.taken(attention_mask=tensor([[1] * len(TEXT)]))):
        if runs(inputs):
            return Found(inputs, failure)
    raise errors[0]


def inputs_for(model: Any) -> Iterator[Json]:
    """The inputs for a model that the user made, if any are found."""
    found = None
    # A forward may change a model, and draw random numbers.
    with suppress(Exception), torch.no_grad(), torch.random.fork_rng(devices=[]):
        found = find_inputs(copy.deepcopy(model).float())
    if found:
        yield found.inputs


def _marks(guesses: Guesses, kind: str, token: int, count: int) -> list[tuple[str, int]]:
    """The tokens that stand for one image or sound in the text, each with its kind."""

    def border(side: str) -> list[tuple[str, int]]:
        names = [f"{kind}_{side}_token_id", *[f"vision_{side}_token_id"] * (kind != "audio")]
        return [("text", found)] if count and (found := guesses.field(*names)) else []

    start = border("start")
    # Some models skip the token after the last placeholder, though their configuration does not name it.
    return [*start, *[(kind, token)] * count, *(border("end") or [("text", TEXT[0])] * len(start))]


def _with_text(guesses: Guesses, media: Json, marks: list[tuple[str, int]]) -> Json:
    """The text has a placeholder token for each vector that an image or a sound becomes."""
    taken = {token for kind, token in marks if kind != "text"}
    words = [word + 10 if word in taken else word for word in TEXT]
    ids = [words[0], *(token for _, token in marks), *words[1:]]
    inputs = guesses.taken(input_ids=tensor([ids])) | guesses.others() | media
    if "input_ids" in media or "input_ids" not in inputs:
        return {name: value for name, value in inputs.items() if value is not None}
    if marks:
        kinds = [0, *(int(kind == "image") for kind, _ in marks), *[0] * len(TEXT[1:])]
        inputs |= guesses.taken(mm_token_type_ids=tensor([kinds]))
    mask = guesses.arguments.get("attention_mask")
    if mask and (media or mask.default is mask.empty):
        inputs["attention_mask"] = tensor([[1] * len(ids)])
    return inputs


def _placeholders(
    model: Any, guesses: Guesses, kind: str, form: Json, errors: list[Exception]
) -> Iterator[tuple[int, int]]:
    """The placeholder token, with each number of it that is worth a try."""
    token = guesses.field(*PLACEHOLDERS[kind])
    if kind == "image" and token is None:
        token = guesses.field(*PLACEHOLDERS["video"])
    if token is None or "input_ids" not in guesses.arguments:
        yield 0, 0
        return
    first = 1
    with suppress(Exception):
        features = getattr(model, f"get_{kind}_features")(**make_inputs(form))
        vectors = next(tensors_in([getattr(features, "pooler_output", None), features]))
        first = min(vectors.numel() // vectors.shape[-1], MOST_PLACEHOLDERS)
    yield token, first
    # That failed. If for the number, the message tends to hold the right one, or that times the width.
    message = str(errors[-1])
    if re.search(r"tokens|placeholder|shape mismatch", message):
        width = guesses.field("hidden_size", default=1, within="text")
        numbers = [int(each) for each in re.findall(r"\d+", message)]
        for count in dict.fromkeys([*numbers, *(each // width for each in numbers)]):
            if count != first and 0 < count <= MOST_PLACEHOLDERS:
                yield token, count
