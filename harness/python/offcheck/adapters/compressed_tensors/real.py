"""What compressed-tensors does not promise of generated models, and how programs call it."""

from offcheck import Generated
from offcheck.adapters.trees import AFTER_COMPILING

GENERATED = Generated(
    unpromised={
        **AFTER_COMPILING,
        "a tensor keeps its class and attributes, and nothing is documented for the tensors in those": (
            "torchao-*|bnb-*|wrapper-subclass"
        ),
        "nothing is documented for an offloaded model as one graph": "compile-fullgraph Unsupported",
    },
    # Any read loads.
    preloads=False,
)
PLACERS = (
    *(
        f"compressed_tensors.offload:{name}"
        for name in ("dispatch_model", "offload_model", "dispatch_with_map")
    ),
    # With this, `load_offloaded_model` takes over what transformers has loaded.
    "compressed_tensors.offload.load:from_accelerate",
)
