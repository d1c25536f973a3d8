"""Where `type:NAME` starts from, if a class's defaults are unlike the models that are published in it."""

from offcheck.wire import Json

_THREE_BLOCKS: Json = {
    "down_block_types": ["DownEncoderBlock2D"] * 3,
    "up_block_types": ["UpDecoderBlock2D"] * 3,
    "block_out_channels": [128, 256, 256],
}

MODELS: dict[str, Json] = {
    "AutoencoderKL": _THREE_BLOCKS,
    "AutoencoderKLTemporalDecoder": {
        "down_block_types": ["DownEncoderBlock2D"] * 3,
        "block_out_channels": [128, 256, 256],
    },
    "AutoencoderKLHunyuanImage": {
        "in_channels": 3,
        "out_channels": 3,
        "latent_channels": 4,
        "block_out_channels": [128, 256, 256],
        "layers_per_block": 1,
        "spatial_compression_ratio": 4,
        "sample_size": 16,
    },
    "DiTTransformer2DModel": {"out_channels": 8},
    "EasyAnimateTransformer3DModel": {"in_channels": 4, "out_channels": 4, "patch_size": 2},
    "LatteTransformer3DModel": {
        "in_channels": 4,
        "out_channels": 8,
        "patch_size": 2,
        "cross_attention_dim": 1152,
        "caption_channels": 4096,
        "norm_type": "ada_norm_single",
        "video_length": 5,
    },
    "PixArtTransformer2DModel": {"caption_channels": 4096},
    "PRXTransformer2DModel": {"axes_dim": [32, 32]},
    "Transformer2DModel": {"in_channels": 8, "cross_attention_dim": 768},
    "VQModel": _THREE_BLOCKS,
}

_VAE: Json = {"vae": {"AutoencoderKL": _THREE_BLOCKS}}
_SHIFTED_VAE: Json = {"vae": {"AutoencoderKL": _THREE_BLOCKS | {"latent_channels": 16, "shift_factor": 0.1}}}
_CLIP: Json = {"text_encoder": {"CLIPTextModel": {}}, "tokenizer": {"CLIPTokenizer": {}}}
_SECOND_CLIP: Json = {
    "text_encoder_2": {"CLIPTextModelWithProjection": {}},
    "tokenizer_2": {"CLIPTokenizer": {}},
}
_FLOW: Json = {"scheduler": {"FlowMatchEulerDiscreteScheduler": {}}}
_UNET: Json = {"unet": {"UNet2DModel": {"sample_size": 32}}}
_XL: Json = {
    "sample_size": 128,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    "block_out_channels": [320, 640, 1280],
}

PIPELINES: dict[str, Json] = {
    "DDIMPipeline": {**_UNET, "scheduler": {"DDIMScheduler": {}}},
    "DDPMPipeline": {**_UNET, "scheduler": {"DDPMScheduler": {}}},
    "DiTPipeline": {
        **_VAE,
        "transformer": {"DiTTransformer2DModel": MODELS["DiTTransformer2DModel"]},
        "scheduler": {"DDIMScheduler": {}},
    },
    "FluxPipeline": {
        **_SHIFTED_VAE,
        **_CLIP,
        **_FLOW,
        "text_encoder_2": {"T5EncoderModel": {}},
        "tokenizer_2": {"T5Tokenizer": {}},
        "transformer": {"FluxTransformer2DModel": {"guidance_embeds": True}},
    },
    "PixArtSigmaPipeline": {
        **_VAE,
        "text_encoder": {"T5EncoderModel": {}},
        "tokenizer": {"T5Tokenizer": {}},
        "transformer": {"PixArtTransformer2DModel": MODELS["PixArtTransformer2DModel"]},
        "scheduler": {"DPMSolverMultistepScheduler": {}},
    },
    "StableDiffusion3Pipeline": {
        **_SHIFTED_VAE,
        **_CLIP,
        **_SECOND_CLIP,
        **_FLOW,
        "text_encoder": {"CLIPTextModelWithProjection": {}},
        "text_encoder_3": {"T5EncoderModel": {}},
        "tokenizer_3": {"T5Tokenizer": {}},
        "transformer": {"SD3Transformer2DModel": {}},
    },
    "StableDiffusionPipeline": {
        **_VAE,
        **_CLIP,
        "unet": {"UNet2DConditionModel": {"sample_size": 64}},
        "scheduler": {"DDIMScheduler": {"steps_offset": 1, "clip_sample": False}},
    },
    "StableDiffusionXLPipeline": {
        **_VAE,
        **_CLIP,
        **_SECOND_CLIP,
        "unet": {"UNet2DConditionModel": _XL},
        "scheduler": {"EulerDiscreteScheduler": {}},
    },
    "WanPipeline": {
        **_FLOW,
        "vae": {"AutoencoderKLWan": {}},
        "text_encoder": {"UMT5EncoderModel": {}},
        "tokenizer": {"T5Tokenizer": {}},
        "transformer": {"WanTransformer3DModel": {}},
    },
}
