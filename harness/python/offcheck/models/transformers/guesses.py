"""Inputs that a model may take, from the names of its arguments and the sizes in its configuration."""

import inspect
from collections.abc import Iterator
from typing import Any

from offcheck.models.transformers.fields import parts
from offcheck.wire import Json

# Few models give any of these ids a special meaning.
TEXT = [15, 19, 14, 17, 21, 16, 13, 18]


def randn(*shape: int) -> Json:
    return {"randn": list(shape)}


def tensor(values: Any) -> Json:
    return {"tensor": values}


class Guesses:
    """Each method yields the forms in which models take one kind of data, the commonest first."""

    def __init__(self, model: Any) -> None:
        self.arguments = inspect.signature(model.forward).parameters
        self.fields: Json = model.config.to_dict()
        self.has_video_tower = any(name.endswith("video_tower") for name, _ in model.named_modules())

    def field(self, *names: str, default: Any = None, within: str = "") -> Any:
        """The first of these that is set, looking first in the parts whose name starts with `within`."""
        inner = [v for k, v in self.fields.items() if within and k.startswith(within) and isinstance(v, dict)]
        found = [part for each in (*inner, self.fields) for part in parts(each)]
        return next((v for name in names for part in found if (v := part.get(name))), default)

    def taken(self, **inputs: Any) -> Json:
        return {name: value for name, value in inputs.items() if name in self.arguments}

    def picture(self) -> tuple[int, int, int, int]:
        patch = self.field("patch_size", default=16, within="vision")
        patch = patch if isinstance(patch, int) else patch[-1]
        size = self.field("image_size", "img_size", default=max(4 * patch, 64), within="vision")
        height, width = (size, size) if isinstance(size, int) else size[-2:]
        channels = self.field("num_channels", default=3, within="vision")
        return channels if isinstance(channels, int) else 3, height, width, patch

    def images(self) -> Iterator[Json]:
        channels, height, width, patch = self.picture()
        flat = channels * patch * patch
        frames = self.field("num_frames", "frames_per_clip", default=2)
        steps = self.field("temporal_patch_size", "patch_temporal", default=1, within="vision")
        for name in ("image_grid_thw", "grid_thw", "grid_thws"):
            if name in self.arguments:
                pixels = "pixel_values" if "pixel_values" in self.arguments else "hidden_states"
                merge = self.field("spatial_merge_size", default=1)
                grid = self.taken(merge_sizes=tensor([2]), image_merge_sizes=tensor([2]))
                grid[name] = tensor([[1, 4, 4]])
                for shape in ([flat * steps], [channels, patch, patch], [flat]):
                    yield {pixels: randn(16, *shape)} | grid
                yield {pixels: randn(1, 16, channels, patch, patch)} | grid
                yield {pixels: randn(16 // merge**2, merge * patch, merge * patch, channels)} | grid
        if "image_grid_hw" in self.arguments and "image_token_id" in self.fields:
            yield {"pixel_values": randn(16, flat), "image_grid_hw": tensor([[4, 4]])}
        if "target_sizes" in self.arguments:
            yield {"pixel_values": randn(1, channels, patch, 16 * patch), "target_sizes": tensor([[4, 4]])}
        if "flattened_patches" in self.arguments:
            # Each starts with its row and its column.
            values = [i % 5 / 4 for i in range(self.field("patch_embed_hidden_size", default=32))]
            yield {"flattened_patches": tensor([[[1, 1, *values], [1, 2, *values[::-1]]]])}
        if "image_token_pooling" in self.arguments:
            count = (height // patch) * (width // patch)
            yield {
                "pixel_values": randn(1, count, flat),
                "image_token_pooling": tensor([[0, 1, 2, 3]]),
            } | self.taken(
                image_grids=tensor([[1, 1, 0, 0]]),
                image_num_crops=tensor([1]),
                image_position_ids=tensor([[0, 1, 2, 3]]),
            )
        if "image_patches" in self.arguments:
            yield {"image_patches": randn(1, 4, flat)}
        if "pixel_values" not in self.arguments:
            return
        if "spatial_shapes" in self.arguments:
            mask = tensor([[1] * 16])
            yield self.taken(
                pixel_values=randn(1, 16, flat), spatial_shapes=tensor([[4, 4]]), pixel_attention_mask=mask
            )
        for name in ("image_position_ids", "pixel_position_ids"):
            if name in self.arguments:
                side = self.field("pooling_kernel_size", default=2)
                places = [[x, y] for y in range(side) for x in range(side)]
                yield {"pixel_values": randn(1, len(places), flat), name: tensor([places])}
                yield {"pixel_values": randn(1, 1, flat * len(places)), name: tensor([[[0, 0]]])}
        if "aspect_ratio_ids" in self.arguments:
            tiles = self.field("max_num_tiles", default=4)
            yield {
                "pixel_values": randn(1, 1, tiles, channels, height, width),
                "aspect_ratio_ids": tensor([[1]]),
                "aspect_ratio_mask": tensor([[[1] * tiles]]),
            }
        sizes = self.taken(image_sizes=tensor([[height, width]]))
        for lead in dict.fromkeys([(1,), (1, 1), (1, frames), (1, 2), (1, 3)]):
            pixels_only = {"pixel_values": randn(*lead, channels, height, width)}
            yield from [pixels_only | sizes, pixels_only] if sizes else [pixels_only]
        yield {"pixel_values": randn(4, steps, patch, patch, channels)}
        yield {"pixel_values": randn(1, channels, frames, height, width)}
        if max(height, width) < 256:
            yield {"pixel_values": randn(1, channels, 256, 256)}

    def videos(self) -> Iterator[Json]:
        if "pixel_values_videos" in self.arguments and (
            self.has_video_tower or "pixel_values" not in self.arguments
        ):
            channels, height, width, _ = self.picture()
            frames = self.field("num_frames", "frames_per_clip", default=2)
            yield {"pixel_values_videos": randn(1, frames, channels, height, width)}

    def sounds(self) -> Iterator[Json]:
        names = ("num_mel_bins", "feature_projection_input_dim", "input_feat_size", "input_feat_per_channel")
        bins = self.field(
            *names, "n_mel_bins", "input_dim", "feature_size", "input_size", default=80, within="audio"
        )
        if "input_values" in self.arguments:
            yield {"input_values": randn(1, 3200)}
            yield {"input_values": randn(1, 1, 3840)}
            yield {"input_values": randn(1, 3840)}
            yield {"input_values": randn(1, self.field("max_length", default=32), bins)}
        for name in ("input_features", "audio_input_features"):
            if name not in self.arguments:
                continue
            whole = 2 * self.field("max_source_positions", default=16, within="audio")
            for length in dict.fromkeys([whole, 32, 2 * self.field("n_window", default=16)]):
                for on in (1, True):
                    mask = tensor([[on] * length])
                    masks = self.taken(feature_attention_mask=mask, input_features_mask=mask)
                    for shape in ([bins, length], [length, bins]):
                        yield {name: randn(1, *shape)} | masks
                    if not masks:
                        break
            # Some take several frames stacked as one.
            for stacked in dict.fromkeys([1, self.field("num_stacked_frames", default=4)]):
                yield {name: randn(1, 32, bins * stacked)}
                yield {name: randn(1, 32, bins * stacked)} | self.taken(
                    input_features_mask=tensor([[1] * 32])
                )

    def others(self) -> Json:
        """What goes with any of them."""
        if self.fields.get("use_decoder_only_language_model"):
            return {}
        return self.taken(decoder_input_ids=tensor([TEXT[:4]]))
