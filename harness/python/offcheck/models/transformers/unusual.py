"""Inputs for the models that take more than text, an image or a sound, or take them in their own form."""

from offcheck.models.transformers.guesses import TEXT, Guesses, randn, tensor
from offcheck.wire import Json

BOXES = [[10 * i, 10, 10 * i + 8, 20] for i in range(len(TEXT))]


def unusual_form(guesses: Guesses) -> Json | None:
    """It stands where an image would: the text is added to it, but for what it sets to None."""
    field = guesses.field
    channels, height, width, patch = guesses.picture()
    image, images = randn(1, channels, height, width), randn(1, 1, channels, height, width)
    hidden, ids = field("hidden_size", default=1), tensor([TEXT])
    match guesses.fields["model_type"]:
        case "autoformer" | "informer" | "time_series_transformer":
            past, future = field("context_length") + max(field("lags_sequence")), field("prediction_length")
            times = field("num_time_features", default=0)
            return {
                **{"past_values": randn(1, past), "past_observed_mask": tensor([[1.0] * past])},
                **{"past_time_features": randn(1, past, times), "future_values": randn(1, future)},
                "future_time_features": randn(1, future, times),
            }
        case "patchtst" | "patchtsmixer":
            return {"past_values": randn(1, field("context_length"), field("num_input_channels"))}
        case "timesfm":
            return {
                "past_values": randn(1, 64),
                "past_values_padding": tensor([[0] * 64]),
                "freq": tensor([[0]]),
            }
        case "timesfm2_5":
            return {"past_values": randn(1, 64)}
        case "decision_transformer":
            return {
                **{"states": randn(1, 4, field("state_dim")), "actions": randn(1, 4, field("act_dim"))},
                **{"returns_to_go": randn(1, 4, 1), "timesteps": tensor([[0, 1, 2, 3]])},
                "attention_mask": tensor([[1] * 4]),
            }
        case "bros":
            return {"bbox": tensor([[[each / 100 for each in box] for box in BOXES]])}
        case "udop":
            return {"bbox": tensor([[[each / 100 for each in box] for box in BOXES]]), "pixel_values": image}
        case "layoutlmv3":
            side = field("input_size")
            return {"bbox": tensor([BOXES]), "pixel_values": randn(1, channels, side, side)}
        case "longformer" | "led":
            return {"global_attention_mask": tensor([[1] + [0] * (len(TEXT) - 1)])}
        case "luke":
            return {
                **{"entity_ids": tensor([[3]]), "entity_position_ids": tensor([[[1, 2]]])},
                "entity_attention_mask": tensor([[1]]),
            }
        case "lxmert":
            return {"visual_feats": randn(1, 2, field("visual_feat_dim")), "visual_pos": randn(1, 2, 4)}
        case "visual_bert":
            return {"visual_embeds": randn(1, 2, field("visual_embedding_dim"))}
        case "evolla":
            return {"protein_input_ids": ids, "protein_attention_mask": tensor([[1] * len(TEXT)])}
        case "blip_2_qformer":
            seen = randn(1, 4, field("encoder_hidden_size"))
            return {"query_embeds": randn(1, 4, hidden), "encoder_hidden_states": seen}
        case "instructblip":
            return {"pixel_values": image, "qformer_input_ids": ids}
        case "instructblipvideo":
            return {"pixel_values": randn(1, 4, channels, height, width), "qformer_input_ids": ids}
        case "idefics":
            return {"pixel_values": images, "image_attention_mask": tensor([[[1]] * len(TEXT)])}
        case "granite_docling":
            return {"pixel_values": images, "pixel_attention_mask": tensor([[True]])}
        case "kosmos-2" | "kosmos-2.5":
            count = field("latent_query_num")
            places = [0, *[1] * count, 0]
            text = {"input_ids": tensor([[5] * len(places)]), "attention_mask": tensor([[1] * len(places)])}
            return next(guesses.images()) | text | {"image_embeds_position_mask": tensor([places])}
        case "deepseek_vl_hybrid":
            side = field("image_size", within="high_res")
            return {"pixel_values": image, "high_res_pixel_values": randn(1, channels, side, side)}
        case "neomme":
            return {"pixel_values": randn(4, channels * patch * patch)}
        case "oneformer":
            return {"pixel_values": image, "task_inputs": randn(1, field("task_seq_len"))}
        case "sam" | "sam_hq" | "sam2" | "sam3_tracker" | "edgetam":
            prompts = {"input_points": tensor([[[[3.0, 5.0]]]]), "input_labels": tensor([[[1]]])}
            return {"pixel_values": image, "input_boxes": tensor([[[1.0, 2.0, 9.0, 8.0]]])} | prompts
        case "seggpt":
            half = randn(1, channels, height // 2, width)
            return dict.fromkeys(("pixel_values", "prompt_pixel_values", "prompt_masks"), half)
        case "clap":
            sound = randn(1, 4 if field("enable_fusion") else 1, 32, field("num_mel_bins"))
            return {"input_features": sound, "is_longer": tensor([[True]])}
        case "pop2piano":
            return {
                "input_features": randn(1, 4, field("d_model")),
                "input_ids": None,
                "attention_mask": None,
            }
        case "dia":
            return {"decoder_input_ids": tensor([[[5] * field("num_channels", within="decoder")] * 2])}
        case "gemma3n_audio":
            return {
                "audio_mel": randn(1, 32, field("input_feat_size")),
                "audio_mel_mask": tensor([[False] * 32]),
            }
        case "liquid_codec" | "liquid_codec_encoder":
            return {"input_features": randn(1, 3 * (field("n_fft") // 2 + 1), 12)}
        case "musicgen" | "musicgen_melody":
            codes = tensor([TEXT[:2]] * field("num_codebooks", within="decoder"))
            chroma = guesses.taken(input_features=randn(1, 4, field("num_chroma", default=1)))
            return {"input_ids": ids, "decoder_input_ids": codes} | chroma
        case "kyutai_speech_to_text":
            return {"input_ids": tensor([[[token] * (field("num_codebooks") + 1) for token in TEXT[:2]]])}
        case "phi4_multimodal":
            side, sound = height // patch, field("input_size", within="audio")
            return {
                "input_ids": tensor(
                    [[TEXT[0], *[field("image_token_id")] * 13, *[field("audio_token_id")] * 2, TEXT[1]]]
                ),
                "image_pixel_values": randn(1, 2, channels, height, width),
                "image_sizes": tensor([[height, width]]),
                "image_attention_mask": tensor([[[[1] * side] * side] * 2]),
                "audio_input_features": randn(1, 16, sound),
                "audio_embed_sizes": tensor([2]),
            }
        case "xcodec2" | "neucodec":
            features = randn(1, 4, field("feature_projection_input_dim"))
            return {"input_values": randn(1, 1, 1280), "input_features": features}
        case "vibevoice_acoustic_tokenizer_encoder":
            return {"hidden_states": randn(1, 1, 3200)}
        case "vibevoice_acoustic_tokenizer_decoder":
            return {"hidden_states": randn(1, hidden, 2)}
        case "mimi_decoder" | "pocket_tts_audio_tokenizer_decoder":
            return {"latents": randn(1, hidden, 2)}
        case "liquid_codec_decoder":
            return {"latents": randn(1, field("num_codebooks") * field("codebook_dim"), 4)}
        case "inkling2_vision" | "inkling2_loop":
            side = patch * field("spatial_merge_size")
            return {"pixel_values": randn(4, side, side, channels), "image_grid_thw": tensor([[1, 2, 2]])}
        case "omdet-turbo":
            mask = tensor([[1] * len(TEXT)])
            return {
                **{"pixel_values": image, "classes_input_ids": ids, "classes_attention_mask": mask},
                **{"tasks_input_ids": ids, "tasks_attention_mask": mask, "classes_structure": tensor([1])},
            }
        case "pe_audio_video" | "pe_audio_video_encoder":
            return next(guesses.videos()) | {"input_values": randn(1, 1, 3840)}
        case "nemotron3_5_transcribe_word_timestamp":
            return {"inputs_embeds": randn(1, 8, hidden)}
    return None
