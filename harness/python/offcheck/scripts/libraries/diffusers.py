"""The calls of `offcheck.adapters.diffusers`."""

import diffusers

from offcheck.scripts import syntax
from offcheck.scripts.helpers import by_name
from offcheck.scripts.libraries.base import Call, Library
from offcheck.scripts.syntax import call

_HELPERS = by_name('''
def group_of(model, name):
    """The tensor, and the nearest group that holds it."""
    parts = name.split(".")
    above = [model.get_submodule(".".join(parts[:depth])) for depth in reversed(range(len(parts)))]
    tensor = getattr(above[0], parts[-1])
    for module in [*above, *model.modules()]:
        hook = hasattr(module, "_diffusers_hook") and module._diffusers_hook.get_hook("group_offloading")
        if hook:
            held = [t for each in hook.group.modules for t in (*each.parameters(), *each.buffers())]
            if any(t is tensor for t in (*held, *hook.group.parameters, *hook.group.buffers)):
                return tensor, hook.group
    return tensor, None


def value_of(model, name):
    tensor, group = group_of(model, name)
    if group and group.offload_to_disk_path:
        return load_file(group.safetensors_file_path).get(group.tensor_to_key.get(tensor))
    return tensor


def rests_on(model, name):
    tensor, group = group_of(model, name)
    return "disk" if group and group.offload_to_disk_path else str(tensor.device)


class Shift(ModelHook):
    def __init__(self, amount):
        super().__init__()
        self.amount = amount

    def pre_forward(self, module, *args, **kwargs):
        return shifted(self.amount, args, kwargs)


class ShiftAround(ModelHook):
    def __init__(self, amount):
        super().__init__()
        self.amount = amount

    def new_forward(self, module, *args, **kwargs):
        args, kwargs = shifted(self.amount, args, kwargs)
        return self.fn_ref.original_forward(*args, **kwargs)
''')


class Diffusers(Library):
    name = "diffusers"
    version = diffusers.__version__

    def __init__(self) -> None:
        self.imports = dict.fromkeys(
            ("HookRegistry", "ModelHook", "apply_group_offloading"), "diffusers.hooks"
        )
        self.helpers = _HELPERS

    def offload(self, it: Call) -> str:
        by_block = it.preloads_any()
        return call(
            "apply_group_offloading",
            it.module,
            onload_device=syntax.device(it.action["device"]),
            offload_type='"block_level"' if by_block else '"leaf_level"',
            num_blocks_per_group="2" if by_block else None,
            offload_to_disk_path=it.folder if it.action["to"] == "disk" else None,
        )

    def remove(self, it: Call) -> list[str]:
        return [
            f'{_registry(it.model)}.remove_hook("group_offloading", recurse=True)',
            f'{it.model}.to("cpu")',
        ]

    def read_state(self, it: Call) -> str:
        return f"{it.model}.state_dict()"

    def add_hook(self, it: Call) -> str:
        number = it.action["hook"]
        hook = call("ShiftAround" if number % 2 else "Shift", str(it.action["shift"]))
        return f'{_registry(it.module)}.register_hook({hook}, "user_{number}")'

    def remove_hook(self, it: Call) -> str:
        return f'{_registry(it.module)}.remove_hook("user_{it.action["hook"]}", recurse=False)'


def _registry(module: str) -> str:
    return f"HookRegistry.check_if_exists_or_initialize({module})"
