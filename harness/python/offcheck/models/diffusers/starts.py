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
