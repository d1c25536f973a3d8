"""What released checkpoints set, and the default configurations leave out."""

import copy

from offcheck.models.transformers.fields import parts
from offcheck.wire import Json

# Without these a default configuration cannot be made, or cannot run.
REQUIRED: dict[str, Json] = {}

# Switches that add weights or change which ones are read. Each is turned on wherever it is off.
SWITCHES = (
    *("use_qk_norm", "qk_layernorm", "qk_layer_norms", "qk_layer_norms_perceiver", "use_resampler"),
    *("do_stable_layer_norm", "conv_bias", "use_swiglu_ffn", "use_gated_mlp", "use_layerscale"),
    *("with_box_refine", "two_stage", "use_shared_attention_adapter", "use_mem_rope", "mamba_rms_norm"),
    *("use_relative_position_bias", "use_relative_position_embeddings", "relative_attention", "use_task_id"),
    *("enable_fusion", "use_fov_model", "use_conv_embed", "emb_layer_norm_before", "use_double_wide_mlp"),
)
_DEBERTA = {"pos_att_type": ["p2c", "c2p"], "position_biased_input": False}
# By model type, also of a part.
FEATURES: dict[str, Json] = {
    "deberta": _DEBERTA,
    "deberta-v2": _DEBERTA
    | {"position_buckets": 256, "norm_rel_ebd": "layer_norm", "share_att_key": True, "conv_kernel_size": 3},
}


def with_features(fields: Json) -> Json:
    fields = copy.deepcopy(fields)
    for part in parts(fields):
        part |= {name: True for name in SWITCHES if part.get(name) is False}
        part |= copy.deepcopy(FEATURES.get(part.get("model_type", ""), {}))
    return fields
