"""What compressed-tensors does not promise of generated models."""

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
