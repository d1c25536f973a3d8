"""What accelerate adds to generated models and does not promise of them, and how programs call it."""

from typing import Any

from offcheck import Adapter, Declined, Generated, Kind
from offcheck.adapters.trees import AFTER_COMPILING
from offcheck.models.generated.compiling import counting, on_net


def compile_regions(model: Any) -> Any:
    from accelerate import utils

    if not hasattr(utils, "compile_regions"):
        raise Declined("this release has no `compile_regions`")
    return on_net(model, lambda net: utils.compile_regions(net, backend=counting))


GENERATED = Generated(
    unpromised={
        **AFTER_COMPILING,
        "a parameter that moves is made anew, and nothing is documented for its attributes": (
            "+* same-state.metadata"
        ),
        "a parameter is made anew as `cls(value, requires_grad)`, unless accelerate knows its class": (
            "wrapper-subclass TypeError"
        ),
        "a module that reads a child's weights is documented to need `preload_module_classes`": (
            "parameter-list|parameter-dict !preload accepts-valid.no-error|same-output.*"
        ),
        "the store on disk holds NumPy arrays, and nothing is documented for tensor subclasses": (
            "torchao-*|wrapper-subclass disk accepts-valid.no-error"
        ),
        "4-bit layers that are to be offloaded are documented to stay unquantized": "bnb-4bit",
        'an 8-bit weight is put on "cpu" by way of GPU 0, as it is documented only with a GPU': (
            "bnb-int8 dispatch|read-state|save accepts-valid.no-error !TypeError"
        ),
        "`save_model` warns that it keeps only one of the tensors that share a storage": (
            "view-* round-trip.saved"
        ),
        "the hooks that load weights are kept out of compilation on purpose": (
            "compile-fullgraph !resident Unsupported"
        ),
    },
    kinds=(Kind("compile-regions", "compile", compile_regions, "compile-whole"),),
)
LOADERS = {
    **Adapter.loaders,
    "accelerate:load_checkpoint_and_dispatch": {"device_map": {"": "cpu"}, "max_memory": None},
}
PLACERS = ("accelerate:dispatch_model", "accelerate:cpu_offload", "accelerate:disk_offload")
