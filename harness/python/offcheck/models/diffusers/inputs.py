"""Guesses at the inputs of a model's forward, from the names of its parameters and from its settings."""

import inspect
from collections.abc import Iterator
from typing import Any

from offcheck.models.diffusers.shrinking import SIDE, WIDTH, as_list
from offcheck.wire import Json

_WORDS = SIDE
_ONE = {"tensor": [1.0]}
TEXT_WIDTH = (
    *("encoder_hid_dim", "caption_channels", "joint_attention_dim", "text_embed_dim", "text_dim"),
    *("cap_feat_dim", "in_text_dim", "text_in_dim", "context_in_dim", "cross_attention_input_dim"),
    *("cross_attention_dim", "text_hidden_dim", "dit_text_dim", "condition_dim", "embedding_dim"),
)
_CHANNELS = (
    *("in_channels", "input_channels", "encoder_in_channels", "audio_channels", "num_channels"),
    *("in_visual_dim", "io_channels", "num_mels", "latent_channels", "latent_dim", "redux_dim"),
    *("hidden_size", "embedding_dim"),
)
# A forward that takes these is not itself without them, even if they have defaults.
_ESSENTIAL = {"encoder_hidden_states", "timestep", "img_ids", "txt_ids"}


def guesses(cls: Any, settings: Json) -> Iterator[Json]:
    """The likeliest first. For one class, the same place in the order is the same layout at any size."""
    first, *others = list(inspect.signature(cls.forward).parameters.values())[1:]
    needed = {each.name for each in others if each.default is each.empty} | _ESSENTIAL
    if settings.get("guidance_embeds"):
        needed.add("guidance")
    if settings.get("num_class_embeds") or settings.get("norm_type") == "ada_norm_zero":
        needed.add("class_labels")
    if settings.get("addition_embed_type") or settings.get("use_additional_conditions"):
        needed.add("added_cond_kwargs")
    if settings.get("image_dim"):
        needed.add("encoder_hidden_states_image")
    for shape in _shapes(cls.__name__, settings):
        known, spare = _known(shape, settings), _spare(shape, settings)
        offered = known | {name: value for name, value in spare.items() if name in needed}
        inputs = {first.name: {"randn": shape}} | {
            each.name: offered[each.name] for each in others if each.name in offered
        }
        if "cap_feats" in needed:
            # Each sample has its own size, so a batch is a list.
            inputs |= {first.name: [{"randn": [shape[1], 1, *shape[-2:]]}]}
        yield inputs
        for each in others:
            if each.name in spare and each.name not in inputs:
                yield inputs | {each.name: spare[each.name]}


def _size(settings: Json, *names: str, otherwise: int = WIDTH) -> int:
    return int(next((as_list(settings[name])[0] for name in names if settings.get(name)), otherwise))


def _shapes(name: str, settings: Json) -> list[list[int]]:
    channels = _size(settings, *_CHANNELS, otherwise=3)
    halvings = max((len(as_list(settings[key])) for key in settings if "block_out" in key), default=0)
    side = max(SIDE, 2**halvings)
    if "VAE" in name.upper() or "Autoencoder" in name:
        side = max(side, 16, _size(settings, "spatial_compression_ratio", otherwise=0))
    elif name.startswith(("DiT", "HunyuanDiT")):
        # Its table of positions has one size.
        side = _size(settings, "sample_size")
    image, tokens, sound = [1, channels, side, side], [1, 16, channels], [1, channels, 32]
    videos = [[1, channels, 5, side, side], [1, 3, channels, side, side], [1, channels, 1, 64, 64]]
    rest = [[1, 2, side, side, channels], [1, channels, 2048], [1, channels]]
    if "Audio" in name or "1D" in name or "audio_channels" in settings:
        return [sound, tokens, image, *rest]
    if "3D" in name or "Video" in name:
        return [*videos, tokens, image, sound, *rest]
    return [image, tokens, *videos, sound, *rest]


def _known(shape: list[int], settings: Json) -> Json:
    """What is passed whenever the forward takes it."""
    text = {"randn": [1, _WORDS, _size(settings, *TEXT_WIDTH)]}
    axes = len(settings.get("axes_dims_rope") or "thw")
    sizes = {"tensor": [[16.0, 16.0]]}
    # A UNet's condition is an image in pixels. A transformer's is like its input.
    pixels = [1, settings.get("conditioning_channels"), *(8 * side for side in shape[2:])]
    return {
        **dict.fromkeys(("timestep", "timesteps", "timestep_ratio", "t"), _ONE),
        **dict.fromkeys(("encoder_hidden_states", "text_bth"), text),
        **dict.fromkeys(("original_size", "target_size", "crop_coords"), sizes),
        "pooled_projections": {"randn": [1, _size(settings, "pooled_projection_dim", "in_text_dim2")]},
        "cap_feats": [{"randn": text["randn"][1:]}],
        "img_ids": {"randn": [16, axes]},
        "txt_ids": {"randn": [_WORDS, axes]},
        "img_shapes": [[[1, 4, 4]]],
        "controlnet_cond": {"randn": pixels if "down_block_types" in settings else shape},
        **({"num_frames": 1, "height": 4, "width": 4} if len(shape) == 3 else {}),
    }


def _spare(shape: list[int], settings: Json) -> Json:
    """What is passed if it has no default, or if the forward fails without it."""
    mask = {"tensor": [[True] * _WORDS]}
    added: Json = {"resolution": {"randn": [1, 2]}, "aspect_ratio": {"randn": [1, 1]}}
    if settings.get("addition_embed_type") == "text_time":
        pooled = settings["projection_class_embeddings_input_dim"] - 6 * settings["addition_time_embed_dim"]
        added = {"text_embeds": {"randn": [1, pooled]}, "time_ids": {"randn": [1, 6]}}
    return {
        **dict.fromkeys(("encoder_attention_mask", "encoder_hidden_states_mask", "encoder_mask"), mask),
        **dict.fromkeys(("guidance", "r_timestep", "timestep_r", "fps"), _ONE),
        "class_labels": {"tensor": [1]},
        "added_cond_kwargs": added,
        "added_time_ids": {"randn": [1, 3]},
        "encoder_hidden_states_image": {"randn": [1, 4, _size(settings, "image_dim")]},
        "image_embeds": {"randn": [1, 4, _size(settings, "image_embed_dim", "image_proj_dim")]},
        "padding_mask": {"randn": [1, 1, *shape[-2:]]},
        "proj_embedding": {"randn": [1, _size(settings, "embedding_dim")]},
        "control_hidden_states": {"randn": [1, _size(settings, "vace_in_channels"), *shape[2:]]},
        "text_lens": {"tensor": [_WORDS]},
        "prior_token_id": {"tensor": [[1] * 16]},
        "prior_token_drop": {"tensor": [False]},
        "visual_rope_pos": [{"tensor": [0, 1]}, *[{"tensor": [0, 1, 2, 3]}] * 2],
        "text_rope_pos": {"tensor": list(range(_WORDS))},
    }
