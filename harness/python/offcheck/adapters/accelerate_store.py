"""Reading what accelerate's hooks have offloaded."""

from typing import Any

from accelerate.hooks import AlignDevicesHook, SequentialHook
from accelerate.utils import OffloadedWeightsLoader, PrefixedDataset
from torch import nn

from offcheck import Stored, Tier
from offcheck.adapters.trees import lineage


def offloading_hook(module: nn.Module) -> Any:
    """The module's first hook that has a store, whether alone or in a chain. `None` if it has none."""
    pending = [vars(module).get("_hf_hook")]
    while pending:
        hook: Any = pending.pop()
        # Not `hook.offload`, which compressed-tensors switches off inside its scopes.
        if isinstance(hook, AlignDevicesHook) and hook.weights_map is not None:
            return hook
        if isinstance(hook, SequentialHook):
            pending += reversed(hook.hooks)
    return None


def is_chained(module: nn.Module) -> bool:
    """Whether the module's offloading hook is inside a `SequentialHook`."""
    return offloading_hook(module) not in (None, vars(module).get("_hf_hook"))


def closest_hook(model: nn.Module, tensor: str) -> tuple[Any, str] | None:
    """The hook that loads a tensor, and the tensor's key in that hook's `weights_map`."""
    for module, key in lineage(model, tensor):
        hook = offloading_hook(module)
        if hook is not None and (hook.place_submodules or "." not in key):
            return hook, key
    return None


def stored_by_hook(model: nn.Module, tensor: str) -> Stored | None:
    found = closest_hook(model, tensor)
    if found is None:
        return None
    hook, key = found
    module, name = lineage(model, tensor)[0]
    slot = getattr(module, name)
    # A store is made from a state dict, so it also has copies of the buffers that stay resident.
    offloads_buffer = hook.offload_buffers and name not in module._non_persistent_buffers_set
    if name not in module._parameters and not offloads_buffer and not slot.is_meta:
        return None
    tier = _tier(hook.weights_map, key)
    if tier is None and "." in key:
        # A hook that makes its own store visits a shared module once, by its first name.
        hooked = next(above for above, path in lineage(model, tensor) if path == key)
        key = next(f"{path}.{name}" for path, each in hooked.named_modules() if each is module)
        tier = _tier(hook.weights_map, key)
    # A checkpoint goes to disk in its own dtype, and the hook casts it to the slot's at each load.
    return None if tier is None else Stored(tier, lambda: hook.weights_map[key].to(slot.dtype))


def _tier(store: Any, key: str) -> Tier | None:
    # Asking these mappings whether they have a key would load its value.
    while isinstance(store, PrefixedDataset):
        store, key = store.dataset, store.prefix + key
    if isinstance(store, OffloadedWeightsLoader):
        return "cpu" if key in store.state_dict else "disk" if key in store.index else None
    return "cpu" if key in store else None
