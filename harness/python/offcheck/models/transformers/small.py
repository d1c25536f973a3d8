"""Small settings for the architectures whose fields are tied together in ways that no name tells."""

from offcheck.wire import Json

_MUSICGEN = {"text_encoder": {"d_model": 16}, "audio_encoder": {"codebook_size": 128}}
_SAM_PROMPTS = {"vision_config": {"num_pos_feats": 16}}
_SAM2 = {"prompt_encoder_config": {"image_size": 64, "patch_size": 16}}
_SAM2_MAPS = {"backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]}
_SAM2_NECK = {"backbone_channel_list": [64, 32, 16, 8]} | _SAM2_MAPS
# A block has a kernel, widths in and out, a stride, and whether it weighs its channels.
_BLOCKS = [[[3, 32, 32, 1, True]], [[3, 32, 16, 2, False]], [[3, 16, 24, 2, False]], [[3, 24, 32, 2, False]]]
_STAGES = {"backbone_config": {"block_configs": _BLOCKS, "out_indices": [1, 2, 3, 4]}}

# A network from timm is only a name, so its sizes are arguments that the configuration does not hold.
TIMM: dict[str, Json] = {
    "fastvit_mci3": {"hidden_size": 64, "model_args": {"layers": [1] * 5, "embed_dims": [8, 8, 16, 32, 32]}},
    # Its output has this width whatever the arguments.
    "mobilenetv5_300m_enc": {
        "hidden_size": 2048,
        "model_args": {"channel_multiplier": 0.01, "stem_size": 8, "msfa_output_resolution": 2},
    },
    "repvit_m1": {"num_classes": 2, "model_args": {"embed_dim": [8, 16, 32, 64], "depth": [2, 1, 1, 1]}},
    "resnet50": {"model_args": {"layers": [1] * 4, "channels": [4, 4, 8, 8]}},
    "vit_pe_core_large_patch14_336": {
        "model_args": {"embed_dim": 32, "depth": 2, "num_heads": 2, "img_size": 64, "patch_size": 16}
    },
}

# By model type, also of a part. They are written for the first scale: 3 layers of width 32 with 2 heads, and
# images of 4 by 4 patches of 4 pixels. None leaves the value for the class to work out.
SMALL: dict[str, Json] = {
    "align": {"projection_dim": 32, "vision_config": {"out_channels": [8, 8, 8, 8, 8, 8, 32]}},
    "align_vision_model": {"width_coefficient": 1.0, "depth_coefficient": 1.0, "in_channels": [32, *[8] * 6]},
    "apertus1p5": {"image_token_offset": 64, "audio_token_offset": 80},
    "aria": {"projector_patch_to_query_dict": {"16": 4}, "max_value_projector_patch_to_query_dict": 4},
    "bridgetower_vision_model": {"hidden_size": 64},
    "bros": {"hidden_size": 64},
    "chameleon_vqgan": {"num_embeddings": 4, "resolution": 64, "channel_multiplier": [1, 1, 1, 1, 2]},
    "clap_audio_model": {"patch_embeds_hidden_size": 4},
    "cohere_asr_v2": {"alignment_head_config": {"word_timestamp_layer": 1, "word_boundary_layer": 2}},
    "cvt": {"depth": [1, 2, 3]},
    "deepseek_vl_hybrid": {"high_res_vision_config": {"image_size": 64}},
    "dots3_note": {"audio_config": {"adapter_input_size": 32}},
    "dots3_note_text": {"head_dim": 32},
    "dory": {
        "num_hidden_layers": 8,
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp"] * 2,
        "n_input_layers": 2,
        "n_recurrent_layers": 4,
        "n_output_layers": 2,
    },
    "edgetam": _SAM2,
    "edgetam_vision_model": _SAM2_NECK,
    "efficientloftr": {"out_features": [8, 8, 16, 32], "num_attention_heads": 8},
    "efficientnet": {"width_coefficient": 0.025, "depth_coefficient": 1.0, "hidden_dim": 32},
    "emu3_vqgan": {"codebook_size": 4, "channel_multiplier": [1, 1, 1, 1]},
    "ernie4_5_vl_moe_text": {"rope_parameters": {"mrope_section": [3, 3, 2]}},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": 8}},
    "gemma3n": {
        **{"vision_soft_tokens_per_image": 4, "audio_soft_tokens_per_image": 4},
        "vision_config": {"vocab_offset": 96, "vocab_size": 16},
        "audio_config": {"vocab_offset": 112, "vocab_size": 16},
    },
    "gpt_neo": {"num_layers": 4, "attention_types": [[["global", "local"], 2]], "window_size": 4},
    "granite4_vision": {"vision_config": {"hidden_size": 64}},
    "groupvit_vision_model": {
        "num_hidden_layers": 3,
        "depths": [1, 1, 1],
        "num_group_tokens": [4, 2, 0],
        "num_output_groups": [4, 2, 2],
    },
    "hrm_text": {"num_layers_per_stack": None, "num_hidden_layers": 2},
    "inkling2_loop_text": {
        "num_hidden_layers": 6,
        "layer_types": ["hybrid_sliding", "hybrid"] * 3,
        "loop_layer_index_start": 2,
        "loop_layer_index_end": 4,
    },
    "inkling_vision": {"patch_size": 4},
    "layoutlmv3": {"coordinate_size": 6, "shape_size": 4, "input_size": 16},
    "lilt": {"hidden_size": 48},
    "llama4_vision_model": {"intermediate_size": 128},
    "lw_detr_vit": {"image_size": 64, "num_windows": 4},
    "markuplm": {"max_depth": 4, "xpath_unit_hidden_size": 4},
    "mimi": {"vector_quantization_hidden_dimension": 16, "codebook_dim": 16},
    "mllama_vision_model": {"vision_output_dim": 192},
    "mobilenet_v1": {"depth_multiplier": 0.05},
    "mobilenet_v2": {"depth_multiplier": 0.1},
    "molmo2_vision": {"num_position_embeddings": 16},
    "molmo3_vision": {"num_position_embeddings": 16},
    "muse_glimmer": {"out_hidden_size": 128},
    "muse_spark": {"out_hidden_size": 128},
    "omdet-turbo": {"encoder_in_channels": [16, 32, 64]},
    "oneformer": {"conv_dim": 32},
    "pp_ocrv5_mobile_det": {"backbone_config": {"scale": 0.25, "out_indices": [2, 3, 4, 5]}},
    "pp_ocrv6_medium_det": _STAGES,
    "pp_ocrv6_small_det": _STAGES | {"layer_list_out_channels": [32, 16, 24, 32]},
    "radio": {"max_img_size": 16},
    "reformer": {"axial_pos_shape": [8, 16], "axial_pos_embds_dim": [16, 16], "hash_seed": 0},
    "musicgen": _MUSICGEN,
    "musicgen_melody": _MUSICGEN,
    "rt_detr_resnet": {"embedding_size": 16},
    "sam": _SAM_PROMPTS,
    "sam2": _SAM2,
    "sam2_hiera_det_model": {
        "embed_dim_per_stage": [8, 16, 32, 64],
        "hidden_size": 8,
        "window_size_per_stage": [4, 2, 2, 2],
        "global_attention_blocks": [4],
    },
    "sam2_vision_model": _SAM2_NECK,
    "sam3_tracker": {"vision_config": _SAM2_MAPS},
    "sam_hq": _SAM_PROMPTS | {"mask_decoder_config": {"vit_dim": 32}},
    "seggpt": {"image_size": [32, 16], "merge_index": 0},
    "switch_transformers": {
        **{"num_layers": 4, "num_sparse_encoder_layers": 2},
        **{"num_decoder_layers": 4, "num_sparse_decoder_layers": 2},
    },
    "tvp": {"max_img_size": 64, "visual_prompt_size": 8},
    "univnet": {"model_hidden_channels": 8, "model_in_channels": 8, "kernel_predictor_hidden_channels": 8},
    "uvdoc": {
        "backbone_config": {
            "resnet_head": [[3, 8], [8, 8]],
            "resnet_configs": [[[8, 8, 1, False], [8, 8, 3, False]], [[8, 16, 1, True], [16, 16, 3, False]]],
            "stage_configs": [[[16, 1]], [[16, 2], [16, 3]]],
            "out_indices": [1, 2],
        },
        "bridge_connector": [16, 16],
        "out_point_positions2D": [[16, 8], [8, 2]],
    },
    "whisper": {"begin_suppress_tokens": None},
    "xcodec": {"codebook_dim": None},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "zamba": {"attention_hidden_size": None, "attention_head_dim": None},
}
