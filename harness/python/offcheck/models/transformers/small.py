"""Small settings for the architectures whose fields are tied together in ways that no name tells."""

from offcheck.wire import Json

_SAM_PROMPTS = {"vision_config": {"num_pos_feats": 16}}
_SAM2 = {"prompt_encoder_config": {"image_size": 64, "patch_size": 16}}

# By model type, also of a part. They are written for the first scale: 3 layers of width 32 with 2 heads, and
# images of 4 by 4 patches of 4 pixels. None leaves the value for the class to work out.
SMALL: dict[str, Json] = {
    "align": {"projection_dim": 32, "vision_config": {"out_channels": [8, 8, 8, 8, 8, 8, 32]}},
    "align_vision_model": {"width_coefficient": 1.0, "depth_coefficient": 1.0, "in_channels": [32, *[8] * 6]},
    "apertus1p5": {"image_token_offset": 64, "audio_token_offset": 80},
    "aria": {"projector_patch_to_query_dict": {"16": 4}, "max_value_projector_patch_to_query_dict": 4},
    "clap_audio_model": {"spec_size": 64, "num_mel_bins": 16, "patch_embeds_hidden_size": 4},
    "cohere_asr_v2": {"alignment_head_config": {"word_timestamp_layer": 1}},
    "cvt": {"depth": [1, 2, 3]},
    "deepseek_vl_hybrid": {"high_res_vision_config": {"image_size": 64}},
    "dia_decoder": {"num_channels": 9},
    "dory": {
        "num_hidden_layers": 8,
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp"] * 2,
        "n_input_layers": 2,
        "n_recurrent_layers": 4,
        "n_output_layers": 2,
    },
    "efficientloftr": {"out_features": [8, 8, 16, 32]},
    "efficientnet": {"width_coefficient": 0.025, "depth_coefficient": 1.0, "hidden_dim": 32},
    "ernie4_5_vl_moe_text": {"rope_parameters": {"mrope_section": [3, 3, 2]}},
    "fun_asr_nano": {"adaptor_config": {"intermediate_size": 8}},
    "gpt_neo": {"num_layers": 4, "attention_types": [[["global", "local"], 2]], "window_size": 4},
    "groupvit_vision_model": {
        "num_hidden_layers": 3,
        "depths": [1, 1, 1],
        "num_group_tokens": [4, 2, 0],
        "num_output_groups": [4, 2, 2],
    },
    "hrm_text": {"num_layers_per_stack": None, "num_hidden_layers": 2},
    "inkling_vision": {"patch_size": 4},
    "layoutlmv3": {"coordinate_size": 6, "shape_size": 4, "input_size": 16},
    "lilt": {"hidden_size": 48},
    "llama4_vision_model": {"intermediate_size": 128},
    "lw_detr_vit": {"image_size": 64, "num_windows": 4},
    "markuplm": {"max_depth": 4, "xpath_unit_hidden_size": 4},
    "mllama_vision_model": {"vision_output_dim": 192},
    "mobilenet_v1": {"depth_multiplier": 0.05},
    "mobilenet_v2": {"depth_multiplier": 0.1},
    "molmo2_vision": {"num_position_embeddings": 16},
    "radio": {"max_img_size": 16},
    "reformer": {"axial_pos_shape": [8, 16], "axial_pos_embds_dim": [16, 16], "hash_seed": 0},
    "sam": _SAM_PROMPTS,
    "sam2": _SAM2,
    "sam2_hiera_det_model": {
        "embed_dim_per_stage": [8, 16, 32, 64],
        "hidden_size": 8,
        "window_size_per_stage": [4, 2, 2, 2],
        "global_attention_blocks": [4],
    },
    "sam2_vision_model": {
        "backbone_channel_list": [64, 32, 16, 8],
        "backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]],
    },
    "sam3_tracker": {"vision_config": {"backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]}},
    "sam_hq": _SAM_PROMPTS | {"mask_decoder_config": {"vit_dim": 32}},
    "seggpt": {"image_size": [32, 16], "merge_index": 0},
    "tvp": {"max_img_size": 64, "visual_prompt_size": 8},
    "univnet": {"model_hidden_channels": 4, "kernel_predictor_hidden_channels": 4},
    "uvdoc_backbone": {"resnet_head": [[3, 32], [32, 32]]},
    "xcodec": {"codebook_dim": None},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "zamba": {"attention_hidden_size": None, "attention_head_dim": None},
}
