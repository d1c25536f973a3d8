"""The calls of `offcheck.adapters.accelerate`."""

import accelerate
from accelerate import big_modeling, hooks, utils
from accelerate.utils import modeling

from offcheck.adapters.trees import takes
from offcheck.scripts import syntax
from offcheck.scripts.brief import modules
from offcheck.scripts.helpers import by_name
from offcheck.scripts.libraries.accelerate_store import STORE_HELPERS
from offcheck.scripts.libraries.base import Call, Library
from offcheck.scripts.syntax import call, literal, target

_NAMES = {
    "accelerate": "Accelerator cpu_offload disk_offload dispatch_model load_checkpoint_and_dispatch",
    "accelerate.hooks": "ModelHook add_hook_to_module remove_hook_from_module",
    "accelerate.utils": "align_module_device extract_model_from_parallel has_offloaded_params",
    "accelerate.utils.modeling": "check_device_map get_state_dict_offloaded_model infer_auto_device_map",
}
_HELPERS = by_name("""
class Shift(ModelHook):
    def __init__(self, amount):
        self.amount = amount

    def pre_forward(self, module, *args, **kwargs):
        return shifted(self.amount, args, kwargs)
""")


class Accelerate(Library):
    name = "accelerate"
    version = accelerate.__version__

    def __init__(self) -> None:
        self.imports = {name: module for module, names in _NAMES.items() for name in names.split()}
        self.helpers = {**STORE_HELPERS, **_HELPERS}
        self.reads_safetensors = hasattr(modeling, "load_state_dict")

    def dispatch(self, it: Call) -> str:
        targets = set(it.action["map"].values())
        several = len(targets - {"cpu", "disk"}) > 1
        forces = it.action["force"] and takes(big_modeling.dispatch_model, "force_hooks")
        return call(
            "dispatch_model",
            it.model,
            _map(it),
            main_device=str(target(it.action["main"])) if several else None,
            offload_dir=it.folder if "disk" in targets else None,
            force_hooks="True" if forces else None,
            **_options(it),
        )

    def offload(self, it: Call) -> str:
        device = syntax.device(it.action["device"])
        if it.action["to"] == "cpu":
            return call("cpu_offload", it.module, device, **_options(it))
        return call("disk_offload", it.module, it.folder, device, **_options(it))

    def load(self, it: Call) -> str:
        return call(
            "load_checkpoint_and_dispatch",
            it.model,
            "checkpoint",
            # The map's first accelerator is where offloaded modules run.
            _map(it, first=it.action["main"]),
            offload_folder=it.folder if "disk" in it.action["map"].values() else None,
            dtype=it.action["dtype"] and syntax.dtype(it.action["dtype"]),
            **_options(it),
        )

    def remove(self, it: Call) -> list[str]:
        if takes(hooks.remove_hook_from_module, "recurse"):
            return [f"remove_hook_from_module({it.model}, recurse=True)", f'{it.model}.to("cpu")']
        each = [f"for module in {it.model}.modules():", "    remove_hook_from_module(module)"]
        return [*each, f'{it.model}.to("cpu")']

    def plan(self, it: Call) -> str:
        # Early releases fill the devices in the order given.
        ordered = sorted(it.action["budgets"].items(), key=lambda entry: entry[0] == "cpu")
        budgets = (f"{literal(target(device))}: {size}" for device, size in ordered)
        no_split = it.classes.named(it.action["no_split"])
        return call(
            "infer_auto_device_map",
            it.model,
            f"{{{', '.join(budgets)}}}" if ordered else "None",
            dtype=it.action["dtype"] and syntax.dtype(it.action["dtype"]),
            no_split_module_classes=literal(no_split) if no_split else None,
        )

    def check_map(self, it: Call) -> str:
        return call("check_device_map", it.model, _map(it))

    def unwrap(self, it: Call) -> str:
        kinds = [module["kind"] for _, module in modules(it.step.tree)]
        while kinds[0] in ("compiled", "data-parallel"):
            del kinds[0]
        has_option = takes(utils.extract_model_from_parallel, "keep_torch_compile")
        unwrapped = call(
            "extract_model_from_parallel",
            it.model,
            keep_torch_compile="False" if has_option else None,
            recursive="True" if "data-parallel" in kinds else None,
        )
        return f"{it.model} = {unwrapped}"

    def add_hook(self, it: Call) -> str:
        return f"add_hook_to_module({it.module}, Shift({it.action['shift']}), append=True)"

    def is_offloaded(self, it: Call) -> str:
        return call("has_offloaded_params", it.module)

    def load_module(self, it: Call) -> str:
        return call("align_module_device", it.module)

    def read_state(self, it: Call) -> str:
        if len(it.step.plain) == len(list(modules(it.step.tree))):
            return f"{it.model}.state_dict()"
        return call("get_state_dict_offloaded_model", it.model)

    def save(self, it: Call) -> str:
        size = it.action["shard_bytes"]
        return call(
            "Accelerator(cpu=True).save_model", it.model, it.folder, max_shard_size=size and str(size)
        )


def _map(it: Call, first: str | None = None) -> str:
    if it.step.own_map:
        return "device_map"
    entries = sorted(it.action["map"].items(), key=lambda entry: entry[1] != first or first == "cpu")
    return literal({name: target(place) for name, place in entries})


def _options(it: Call) -> dict[str, str | None]:
    return {
        "offload_buffers": "True" if it.action["layout"]["buffers"] else None,
        "preload_module_classes": literal(it.preload) if it.preload else None,
    }
