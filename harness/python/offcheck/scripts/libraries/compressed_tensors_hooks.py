"""The calls of `offcheck.adapters.compressed_tensors.hooks`."""

import compressed_tensors
from compressed_tensors.utils import offload as ct

from offcheck.scripts import syntax
from offcheck.scripts.libraries.accelerate_store import STORE_HELPERS
from offcheck.scripts.libraries.base import Call, Library
from offcheck.scripts.syntax import call, owner_and_name

_NAMES = """
    align_modules delete_offload_module delete_offload_parameter disable_offloading force_cpu_offload
    get_execution_device has_offloaded_params offloaded_dispatch register_offload_module
    register_offload_parameter remove_dispatch update_offload_parameter
"""


class CompressedTensors(Library):
    name = "compressed-tensors"
    version = compressed_tensors.__version__

    def __init__(self) -> None:
        self.imports = dict.fromkeys(_NAMES.split(), "compressed_tensors.utils.offload")
        self.imports["remove_hook_from_module"] = "accelerate.hooks"
        self.helpers = STORE_HELPERS

    def offload(self, it: Call) -> str:
        function = "offloaded_dispatch" if hasattr(ct, "offloaded_dispatch") else "force_cpu_offload"
        return call(function, it.module, syntax.device(it.action["device"]))

    def remove(self, it: Call) -> list[str]:
        if hasattr(ct, "remove_dispatch"):
            return [f"remove_dispatch({it.model})", f'{it.model}.to("cpu")']
        return [f"remove_hook_from_module({it.model}, recurse=True)", f'{it.model}.to("cpu")']

    def usable_device(self, it: Call) -> str:
        return call("get_execution_device", it.module)

    def is_offloaded(self, it: Call) -> str:
        return call("has_offloaded_params", it.module)

    def update(self, it: Call) -> str:
        return call("update_offload_parameter", owner_and_name(it.model, it.action["tensor"]), "new")

    def add_tensor(self, it: Call) -> str:
        return call("register_offload_parameter", owner_and_name(it.model, it.action["tensor"]), "new")

    def delete_tensor(self, it: Call) -> str:
        return call("delete_offload_parameter", owner_and_name(it.model, it.action["tensor"]))

    def add_module(self, it: Call) -> str:
        return call("register_offload_module", owner_and_name(it.model, it.action["module"]), "new")

    def delete_module(self, it: Call) -> str:
        return call("delete_offload_module", owner_and_name(it.model, it.action["module"]))

    def load_module(self, it: Call) -> str:
        return call("align_modules", it.module)

    def keep_loaded(self, it: Call) -> str:
        return "disable_offloading()"
