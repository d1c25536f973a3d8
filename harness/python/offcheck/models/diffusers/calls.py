"""Guesses at the arguments of a short call of a pipeline, from the names of its parameters."""

import inspect
from typing import Any

from offcheck.models.diffusers.shrinking import SIDE, WIDTH
from offcheck.wire import Json

PROMPTS: Json = {"prompt": "a cat", "negative_prompt": "a dog"}
EMBEDDINGS: Json = dict.fromkeys(PROMPTS) | {
    f"{sign}{key}": value
    for sign in ("", "negative_")
    for key, value in {
        "prompt_embeds": {"randn": [1, SIDE, WIDTH]},
        "pooled_prompt_embeds": {"randn": [1, WIDTH]},
        "prompt_embeds_mask": {"tensor": [[1] * SIDE]},
        "prompt_attention_mask": {"tensor": [[1] * SIDE]},
    }.items()
}
_SMALL: Json = {"max_sequence_length": SIDE, "text_encoder_out_layers": [1, 2, 3], "return_index": -2}


def calls(pipeline: Any, full_size: bool) -> list[Json]:
    """The likeliest first. The last have embeddings in place of a prompt, so no text encoder runs."""
    takes = inspect.signature(pipeline.__call__).parameters
    needed = {key for key, each in takes.items() if each.default is each.empty}
    guesses: list[Json] = []
    for text in [PROMPTS] if full_size else [PROMPTS, EMBEDDINGS]:
        for side, frames in [(256, 5)] if full_size else [(32, 5), (64, 9)]:
            media = _media(side, frames)
            if "image" in takes:
                # A call that takes both wants only one.
                del media["video"]
            for given in (media, {key: media[key] for key in media if key in needed}):
                offered = _short(side, frames) | ({} if full_size else _SMALL) | text | given
                offered |= {key: {"randn": [1, WIDTH]} for key in needed if key.endswith("image_embeds")}
                if "strength" in takes:
                    # It skips the first steps, and two are to be left.
                    offered |= {"strength": 0.7, "num_inference_steps": 3}
                guess = {key: value for key, value in offered.items() if key in takes}
                guesses += [guess] * (guess not in guesses)
    return guesses


def _short(side: int, frames: int) -> Json:
    return {
        "class_labels": [1],
        **dict.fromkeys(("control_mode", "image_crf"), 0),
        "intermediate_timesteps": None,
        **dict.fromkeys(("height", "width", "processing_resolution", "resolution"), side),
        "max_area": side * side,
        **dict.fromkeys(("num_frames", "video_length", "frames"), frames),
        # The second step finds what the first left behind.
        **dict.fromkeys(("num_inference_steps", "prior_num_inference_steps"), 2),
        **dict.fromkeys(
            ("use_resolution_binning", "_auto_resize", "clean_caption", "enable_prompt_rewrite"), False
        ),
        "output_type": "pt",
    }


def _media(side: int, frames: int) -> Json:
    picture = {"picture": side}
    return {
        **dict.fromkeys(("image", "mask_image", "control_image", "control_mask", "original_image"), picture),
        **dict.fromkeys(("video", "control_video", "conditioning_frames"), [picture] * frames),
        "hint": {"randn": [1, 3, 2 * side, 2 * side]},
    }
