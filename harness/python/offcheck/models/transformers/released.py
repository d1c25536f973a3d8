"""What released checkpoints set, and the default configurations leave out."""

import copy

from offcheck.models.transformers.fields import merged, parts
from offcheck.wire import Json

_TOWERS: Json = {"vision_config": {}, "audio_config": {}}
_FORECAST = {"prediction_length": 4, "context_length": 10, "num_time_features": 1}
# Each convolution has a kernel, a stride and a padding.
_TEXT_DETECTOR: Json = {
    "scale_factor_list": [1, 2, 4, 8],
    "kernel_list": [3, 2, 2],
    "intraclass_block_config": {"reduce_channel": [1, 1, 0], "return_channel": [1, 1, 0]}
    | {
        f"{shape}_{ratio}ratio": [kernel, 1, [side // 2 for side in kernel]]
        for ratio, size in (("long", 7), ("mid", 5), ("short", 3))
        for shape, kernel in (
            ("vertical_long_to_small_conv", [size, 1]),
            ("horizontal_small_to_long_conv", [1, size]),
            ("symmetric_conv_long", [size, size]),
        )
    },
}
# Arguments from which a default configuration works out more, such as the whole of an optional part.
ARGUMENTS: dict[str, Json] = {
    **dict.fromkeys(("gemma4", "gemma4_unified", "embedding_gemma2"), _TOWERS),
    **dict.fromkeys(("autoformer", "informer", "time_series_transformer"), _FORECAST),
    "nemotron_h_omni": {
        "audio_config": {
            "model_type": "parakeet_encoder",
            "projection_hidden_size": 4096,
            "projection_bias": False,
        }
    },
    "lw_detr": {"projector_scale_factors": [1.0]},
    # With transformers' own Swin, which can shrink, and has its channels where this norm does not look.
    "omdet-turbo": {"use_timm_backbone": False, "apply_layernorm_after_vision_backbone": False},
    "perception_lm": {"vision_config": {"architecture": "vit_pe_core_large_patch14_336"}},
    **dict.fromkeys(("pp_ocrv5_server_det", "pp_ocrv6_medium_det"), _TEXT_DETECTOR),
    # It passes no sizes on to timm, so it gets a network that is small already.
    "timm_backbone": {"backbone": "test_resnet"},
}

# Switches that add weights or change which ones are read. Each is turned on wherever it is off.
SWITCHES = (
    *("use_qk_norm", "qk_layernorm", "qk_layer_norms", "qk_layer_norms_perceiver", "use_resampler"),
    *("do_stable_layer_norm", "conv_bias", "use_gated_mlp", "use_layerscale"),
    *("with_box_refine", "two_stage", "use_shared_attention_adapter", "use_mem_rope", "mamba_rms_norm"),
    *("use_relative_position_bias", "use_relative_position_embeddings", "relative_attention", "use_task_id"),
    *("enable_fusion", "use_fov_model", "use_conv_embed", "emb_layer_norm_before", "use_double_wide_mlp"),
    *("enable_moe_block", "use_qkv_bias", "use_post_layernorm", "standardize", "use_clipped_linears"),
)
# Values for fields that are None, or that are zero where 1 is given.
UNSET: Json = {
    **{"head_dim": 128, "num_key_value_heads": 8, "vocab_size": 1000, "decoder_start_token_id": 0},
    **{"image_token_id": 1001, "image_token_index": 1001, "video_token_index": 1002, "audio_token_id": 1003},
    **{"num_experts": 8, "n_routed_experts": 8, "num_experts_per_tok": 2, "top_k_experts": 2},
    **{"moe_intermediate_size": 512, "n_shared_experts": 1, "first_k_dense_replace": 1},
    **{"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_budget": 4},
    **{"indexer_compress_ratio": 2, "moe_latent_size": 512, "pos_att_type": ["p2c", "c2p"]},
}

_SECTIONS = {"mrope_section": [16, 24, 24]}
_MULTIMODAL_ROPE = (
    *("qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text", "paddleocr_vl_text", "glm4v_text"),
    *("glm4v_moe_text", "glm_image_text", "glm_ocr_text", "hunyuan_vl_text"),
)
_MIXED = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
# The words for the entries of an image codebook, whose digits are written as letters.
_IMAGE_WORDS = {f"IMGIMG{letter}Z": 64 + i for i, letter in enumerate("ABCD")}
_MUSIC = {"pad_token_id": 2048, "decoder_start_token_id": 2048}
_GATED = {"feed_forward_proj": "gated-gelu"}
# By model type, also of a part.
FEATURES: dict[str, Json] = {
    **{name: {"rope_parameters": _SECTIONS} for name in _MULTIMODAL_ROPE},
    "bamba": {"attn_layer_indices": [1]},
    "bert-generation": {"is_decoder": True},
    "blt": {"use_cache": False},
    "chameleon": {"vocabulary_map": {"<image>": 127} | _IMAGE_WORDS},
    "clap_audio_model": {"fusion_type": "aff_2d"},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4} | _SECTIONS}
    },
    "dbrx": {"attn_config": {"rope_theta": 5e5, "clip_qkv": 8.0}, "ffn_config": {"moe_top_k": 2}},
    "deberta-v2": {
        **{"position_buckets": 256, "norm_rel_ebd": "layer_norm", "share_att_key": True},
        **{"conv_kernel_size": 3, "conv_act": "gelu"},
    },
    "deepseek_ocr2_text": {"num_hidden_layers": 3, "mlp_layer_types": ["dense", "sparse", "sparse"]},
    "dinov2_with_registers": {"use_swiglu_ffn": True},
    "edgetam_vision_model": {"backbone_config": {"architecture": "repvit_m1"}},
    "emu3": {
        "vocabulary_map": {"<image>": 127, "<|extra_200|>": 126}
        | {f"<|visual token {i:06}|>": 64 + i for i in range(4)}
    },
    "esm": {
        **{"position_embedding_type": "rotary", "token_dropout": True, "emb_layer_norm_before": True},
        **{"pad_token_id": 1, "mask_token_id": 32},
    },
    "granite4_vision": {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0], [-2, 1]]},
    "granitemoehybrid": {"num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"]},
    "granitemoeshared": {"shared_intermediate_size": 1024},
    "janus_vision_model": {"use_qk_norm": False},
    "lfm2": _MIXED | {"full_attn_idxs": None},
    "lfm2_moe": _MIXED,
    "longt5": _GATED | {"encoder_attention_type": "transient-global", "global_block_size": 4},
    "moonshine_streaming": {"num_key_value_heads": 8},
    "musicgen": _MUSIC,
    "musicgen_melody": _MUSIC,
    "opt": {"word_embed_proj_dim": 512},
    "phi3": {
        "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    },
    "pp_doclayout_v2": {"class_thresholds": [0.5, 0.5], "class_order": [0, 1]},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 151652},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 151652},
    "step3p5": {"sliding_window": 512},
    "t5": _GATED,
    "t5gemma2_encoder": {"text_config": {"dropout_rate": 0.0}},
    "wav2vec2": {"feat_extract_norm": "layer", "adapter_attn_dim": 16},
    "wav2vec2-bert": {"add_adapter": True},
    "xmod": {"default_language": "en_XX"},
}


def with_features(fields: Json) -> Json:
    fields = copy.deepcopy(fields)
    for part in parts(fields):
        part |= {name: True for name in SWITCHES if part.get(name) is False}
        for name in UNSET.keys() & part.keys():
            if part[name] is None or (part[name] == 0 and UNSET[name] == 1):
                part[name] = UNSET[name]
        if part.get("is_encoder_decoder"):
            part.setdefault("decoder_start_token_id", 0)
        part |= merged(part, FEATURES.get(part.get("model_type", ""), {}))
    return fields


def with_own_backbones(fields: Json) -> Json:
    """A backbone from timm is only a name, which cannot shrink. Transformers has the same ResNets itself."""
    fields = copy.deepcopy(fields)
    for part in parts(fields):
        backbone = part.get("backbone_config") or {}
        if backbone.get("model_type") == "timm_backbone" and str(backbone.get("backbone")).startswith(
            "resnet"
        ):
            part["backbone_config"] = {
                **{"model_type": "resnet", "embedding_size": 64, "hidden_sizes": [256, 512, 1024, 2048]},
                **{"depths": [3, 4, 6, 3], "out_indices": backbone.get("out_indices") or [4]},
            }
    return fields
