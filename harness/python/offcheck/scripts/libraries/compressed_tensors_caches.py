"""The calls of `offcheck.adapters.compressed_tensors.caches`."""

import compressed_tensors
from compressed_tensors import offload as ct

from offcheck.adapters.trees import takes, target_of
from offcheck.scripts import syntax
from offcheck.scripts.brief import distinct_modules, modules
from offcheck.scripts.helpers import by_name
from offcheck.scripts.libraries.base import Call, Library
from offcheck.scripts.syntax import call, join, literal, module_at, owner_and_name

_NAMES = """
    align_modules disable_offloading disable_onloading dispatch_model dispatch_with_map from_accelerate
    get_device_map get_execution_device get_offloaded_device register_offload_module remove_dispatch
    to_accelerate update_offload_parameter
"""
_HELPERS = by_name('''
def unloaded(module, name):
    with disable_onloading():
        return getattr(module, name)


def value_of(module, name):
    """Reading loads a cached tensor. After `to_accelerate`, a hook has it."""
    tensor = getattr(module, name)
    if tensor is not None and tensor.is_meta and hasattr(module, "_hf_hook"):
        with contextlib.suppress(KeyError):
            return module._hf_hook.weights_map[name]
    return tensor


def rests_on(module, name):
    device = str(unloaded(module, name).device)
    if device == "meta" and hasattr(module, "_hf_hook"):
        store, key = module._hf_hook.weights_map, name
        while hasattr(store, "prefix"):
            store, key = store.dataset, store.prefix + key
        if key in getattr(store, "state_dict", store):
            return "cpu"
        return "disk" if key in getattr(store, "index", ()) else None
    return str(get_offloaded_device(module)) if device == "meta" else device


def resting_places(model):
    """Where the library says that each module with tensors rests."""
    holds = lambda module: [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    pairs = get_device_map(model)
    with disable_onloading():
        return {name: rests for name, (_, rests) in pairs.items() if holds(model.get_submodule(name))}


def planned(model, memory, no_split):
    model = copy.deepcopy(model)  # planning and placing are one call
    dispatch_model(model, memory, extra_memory=0, no_split_modules=no_split)
    return resting_places(model)


def per_module(model, device_map):
    """Where each module runs and rests. What is offloaded runs on the first GPU in use."""
    main = min((str(place) for place in device_map.values() if "cuda" in str(place)), default="cpu")
    pairs = {}
    for name, _ in model.named_modules():
        rests = target_of(device_map, name) or main
        runs = torch.device(rests if "cuda" in rests else main)
        pairs[name] = (runs, rests if rests == "disk" else torch.device(rests))
    return pairs


def convert(model):
    (from_accelerate if any(hasattr(each, "_hf_hook") for each in model.modules()) else to_accelerate)(model)


class Shift:
    def __init__(self, amount):
        self.amount = amount

    def hook(self, module, args, kwargs):
        return shifted(self.amount, args, kwargs)

    def around(self, forward, *args, **kwargs):
        args, kwargs = shifted(self.amount, args, kwargs)
        return forward(*args, **kwargs)


def add_hook(module, amount, before):
    """Takes the place of `forward` if nothing else has. Returns what takes it off again."""
    if "forward" not in vars(module) and not module._forward_pre_hooks:
        module.forward = functools.partial(Shift(amount).around, module.forward)
        return lambda: delattr(module, "forward")
    return module.register_forward_pre_hook(Shift(amount).hook, prepend=before, with_kwargs=True).remove
''')


class CompressedTensors(Library):
    name = "compressed-tensors"
    version = compressed_tensors.__version__

    def __init__(self) -> None:
        self.imports = dict.fromkeys(_NAMES.split(), "compressed_tensors.offload")
        self.imports |= {"cpu_offload": "accelerate", "disk_offload": "accelerate"}
        self.helpers = _HELPERS
        self._quiet = "False" if takes(ct.dispatch_with_map, "show_progress") else None

    def slot(self, model: str, tensor: str) -> str:
        return call("unloaded", owner_and_name(model, tensor))

    def value(self, model: str, tensor: str) -> str:
        return call("value_of", owner_and_name(model, tensor))

    def place(self, model: str, tensor: str) -> str:
        return call("rests_on", owner_and_name(model, tensor))

    def dispatch(self, it: Call) -> list[str]:
        if it.step.own_map:
            return [self._dispatch(it, it.model, f"per_module({it.model}, device_map)", to_disk=True)]
        main, entries = it.action["main"], []
        for name, _ in distinct_modules(it.step.tree):
            rests = str(target_of(it.action["map"], name) or main)
            entries.append(f"    {literal(name)}: {_pair(rests if 'cuda' in rests else main, rests)},")
        to_disk = "disk" in it.action["map"].values()
        return ["placement = {", *entries, "}", self._dispatch(it, it.model, "placement", to_disk)]

    def offload(self, it: Call) -> list[str]:
        action, to_disk = it.action, it.action["to"] == "disk"
        if not it.preloads_any():
            pair = _pair(action["device"], action["to"])
            pairs = f"{{name: {pair} for name, _ in {it.module}.named_modules()}}"
            return [f"placement = {pairs}", self._dispatch(it, it.module, "placement", to_disk)]
        offload = call(
            f"{action['to']}_offload",
            it.module,
            *([it.folder] if to_disk else []),
            syntax.device(action["device"]),
            offload_buffers="True" if action["layout"]["buffers"] else None,
        )
        return [offload, call("from_accelerate", it.module)]

    def _dispatch(self, it: Call, module: str, pairs: str, to_disk: bool) -> str:
        folder = [it.folder] if to_disk else []
        return call("dispatch_with_map", module, pairs, *folder, show_progress=self._quiet)

    def remove(self, it: Call) -> list[str]:
        return [f"remove_dispatch({it.model}, onload_tensors=True)", f'{it.model}.to("cpu")']

    def convert(self, it: Call) -> str:
        return call("convert", it.model)

    def infer_map(self, it: Call) -> str:
        return call("resting_places", it.model)

    def plan(self, it: Call) -> str:
        sizes = [
            f"{syntax.device(name)}: {size}" for name, size in it.action["budgets"].items() if name != "cpu"
        ]
        memory = f"{{{', '.join(sizes)}}}" if sizes else "None"
        return call("planned", it.model, memory, literal(it.classes.named(it.action["no_split"])))

    def usable_device(self, it: Call) -> str:
        return call("get_execution_device", it.module)

    def update(self, it: Call) -> str:
        return call("update_offload_parameter", owner_and_name(it.model, it.action["tensor"]), "new")

    def replace(self, it: Call) -> list[str]:
        return [self.delete_tensor(it), syntax.assign(it.model, it.action["tensor"], "new")]

    def add_tensor(self, it: Call) -> str:
        if it.action["role"] == "parameter":
            return syntax.assign(it.model, it.action["tensor"], "new")
        return syntax.register(it.model, it.action["tensor"], it.action["role"], "new")

    def delete_tensor(self, it: Call) -> str:
        return syntax.delete(it.model, it.action["tensor"])

    def set_none(self, it: Call) -> str:
        return syntax.assign(it.model, it.action["tensor"], "None")

    def add_module(self, it: Call) -> list[str]:
        """The library offloads only the module that it is given, so each level is registered."""
        top = it.action["module"]
        return [
            call(
                "register_offload_module",
                owner_and_name(it.model, join(top, path) if path else top),
                module_at("new", path),
            )
            for path, _ in modules(it.action["tree"])
        ]

    def delete_module(self, it: Call) -> str:
        return syntax.delete(it.model, it.action["module"])

    def load_module(self, it: Call) -> str:
        return call("align_modules", f"[{it.module}]" if it.action["module"] else it.module)

    def keep_loaded(self, it: Call) -> str:
        return "disable_offloading()"

    def add_hook(self, it: Call) -> str:
        number, shift, before = it.action["hook"], it.action["shift"], it.action["before"]
        if number % 2:
            return f"remove_hook_{number} = add_hook({it.module}, {shift}, before={before})"
        arguments = f"Shift({shift}).hook, prepend={before}, with_kwargs=True"
        return f"remove_hook_{number} = {it.module}.register_forward_pre_hook({arguments}).remove"

    def remove_hook(self, it: Call) -> str:
        return f"remove_hook_{it.action['hook']}()"


def _pair(runs: str, rests: str) -> str:
    return f"({syntax.device(runs)}, {literal(rests) if rests == 'disk' else syntax.device(rests)})"
