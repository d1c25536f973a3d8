"""What a pipeline needs of its components beyond their defaults, as far as its signatures tell.

A pipeline's *words* are the parameters of its `__init__` and `__call__`, and the classes of its components.
"""

import re

from offcheck.wire import Json

_XL: Json = {
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    "block_out_channels": [320, 640, 1280],
}
_SEES_IMAGES: Json = {"image_dim": 1280, "added_kv_proj_dim": 5120}
_FROM_A_PRIOR: Json = {
    "addition_embed_type": "image",
    "encoder_hid_dim_type": "image_proj",
    "encoder_hid_dim": 1280,
    "out_channels": 8,
}
_REGISTERS: Json = {f"{kind}_connector_num_learnable_registers": 4 for kind in ("video", "audio")}

# A pattern for a component's class, patterns for the pipeline's words, and settings. The later rule wins.
_SETTINGS: list[tuple[str, str, Json]] = [
    ("DDIMScheduler", "text_encoder", {"steps_offset": 1, "clip_sample": False}),
    ("UNet2DModel", "", {"sample_size": 32}),
    ("UNet2DConditionModel", "", {"sample_size": 64}),
    ("UNet2DConditionModel|ControlNet(Union)?Model", "text_encoder_2", _XL),
    ("(Sparse)?ControlNet(Union)?Model", "", {"conditioning_embedding_out_channels": [16, 32, 96]}),
    ("AutoencoderKL", "FlowMatch.*|CogView.*", {"latent_channels": 16, "shift_factor": 0.1}),
    ("Flux(Transformer2D|ControlNet)Model", "", {"guidance_embeds": True}),
    ("SanaTransformer2DModel", "SCMScheduler", {"guidance_embeds": True}),
    ("UNet2DConditionModel", "LCMScheduler", {"time_cond_proj_dim": 256}),
    # A condition that is joined to the latents, where the pipeline checks the channels or works them out.
    ("UNet2DConditionModel", "image_guidance_scale", {"in_channels": 8}),
    ("UNet2DConditionModel", "low_res_scheduler", {"in_channels": 7, "num_class_embeds": 1000}),
    ("UNet2DModel", "vqvae", {"in_channels": 6}),
    ("FluxTransformer2DModel", "control_image !controlnet", {"in_channels": 128, "out_channels": 64}),
    (
        "(CogView4|CogVideoX|HunyuanVideo)Transformer.*",
        "image|control_image|control_video",
        {"in_channels": 32},
    ),
    ("SD3ControlNetModel", "control_mask", {"extra_conditioning_channels": 1}),
    ("QwenImageControlNetModel", "control_mask", {"extra_condition_channels": 4}),
    # Without an autoencoder, it predicts pixels and their variance.
    ("UNet2DConditionModel", "watermarker !vae", {"in_channels": 3, "out_channels": 6}),
    ("DDPMScheduler", "watermarker !vae", {"variance_type": "learned_range"}),
    ("UNet2DConditionModel", "image_noising_scheduler !vae", {"in_channels": 6}),
    # An image's embedding as a condition.
    ("(Wan|SkyReelsV2|ChronoEdit)Transformer3DModel", "image_encoder", _SEES_IMAGES),
    ("UNet2DConditionModel", "movq", _FROM_A_PRIOR),
    ("UNet2DConditionModel", "movq hint", {"addition_embed_type": "image_hint", "in_channels": 8}),
    ("DDPMScheduler", "movq UNet2DConditionModel", {"variance_type": "learned_range"}),
    ("VQModel", "UNet2DConditionModel", {"latent_channels": 4}),
    # Parts that are laid over a UNet have its widths when shrunk.
    ("MotionAdapter", "", {"block_out_channels": [16, 32, 32, 32], "motion_norm_num_groups": 4}),
    ("MotionAdapter", "text_encoder_2", {"block_out_channels": [16, 32, 32]}),
    ("T2IAdapter", "", {"channels": [16, 32, 32, 32], "downscale_factor": 4}),
    ("T2IAdapter", "text_encoder_2", {"adapter_type": "full_adapter_xl", "downscale_factor": 8}),
    ("ControlNetUnionModel", "", {"num_trans_channel": 16, "num_proj_channel": 16}),
    # Defaults that no pipeline can use.
    ("LTX2TextConnectors", "", {"text_proj_in_factor": 4} | _REGISTERS),
    ("HunyuanVideoFramepack.*", "", {"has_image_proj": True, "has_clean_x_embedder": True}),
    ("HunyuanImageTransformer2DModel", "text_encoder_2", {"text_embed_2_dim": 1472}),
    ("HunyuanImageTransformer2DModel", "", {"in_channels": 4, "out_channels": 4}),
    ("BriaFiboTransformer2DModel", "", {"in_channels": 16}),
    ("HeliosScheduler", "!pyramid.*", {"stages": 1, "stage_range": [0, 1]}),
    ("ZImageControlNetModel", "", {"control_layers_places": [0, 2], "control_in_dim": 16}),
    ("ZImageControlNetModel", "mask_image", {"control_in_dim": 33}),
    ("LuminaNextDiT2DModel", "", {"num_kv_heads": 8}),
    ("EasyAnimateTransformer3DModel", "", {"in_channels": 16, "out_channels": 16}),
    ("AutoencoderKLHunyuanImage", "", {"scaling_factor": 0.75}),
    ("AutoencoderKLLTX2Video", "", {"spatial_compression_ratio": 32, "temporal_compression_ratio": 8}),
    ("AutoencoderKLLTX2Video", "", {"decoder_block_out_channels": [16, 32, 64]}),
    ("AutoencoderKLLTX2Audio", "", {"mel_bins": 16}),
    ("LTX2VideoTransformer3DModel", "", {"audio_in_channels": 32, "audio_out_channels": 32}),
    ("NucleusMoEImageTransformer2DModel", "", {"out_channels": 16}),
    ("Kandinsky5Transformer3DModel", "", {"in_visual_dim": 16, "out_visual_dim": 16}),
]
_ARGUMENTS: Json = {"boundary_ratio": 0.5, "text_encoder_select_layers": [1, 2, 3]}


def settings(name: str, words: set[str]) -> Json:
    found: Json = {}
    for classes, patterns, changes in _SETTINGS:
        if re.fullmatch(classes, name.rpartition(".")[2]) and _has(words, patterns):
            found |= changes
    return found


def arguments(words: set[str]) -> Json:
    """Those of `__init__` that are no components."""
    return {key: value for key, value in _ARGUMENTS.items() if key in words}


def _has(words: set[str], patterns: str) -> bool:
    """Each of the patterns matches a word, or none if it starts with `!`."""
    return all(
        any(re.fullmatch(pattern.removeprefix("!"), word) for word in words) != pattern.startswith("!")
        for pattern in patterns.split()
    )
