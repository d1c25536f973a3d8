"""How a script reads what accelerate's hooks have offloaded."""

from offcheck.scripts.helpers import by_name

STORE_HELPERS = by_name('''
def store_of(model, name):
    """The `weights_map` of the hook that loads a tensor, and its key there."""
    parts = name.split(".")
    for depth in reversed(range(len(parts))):
        hooks = [vars(model.get_submodule(".".join(parts[:depth]))).get("_hf_hook")]
        for hook in hooks:
            hooks += getattr(hook, "hooks", [])
            if getattr(hook, "weights_map", None) is not None:
                return hook.weights_map, ".".join(parts[depth:])
    return {}, name


def value_of(model, name):
    path, _, leaf = name.rpartition(".")
    tensor = getattr(model.get_submodule(path), leaf)
    store, key = store_of(model, name)
    with contextlib.suppress(KeyError):
        return store[key].to(tensor.dtype) if tensor.is_meta else tensor


def rests_on(model, name):
    path, _, leaf = name.rpartition(".")
    tensor = getattr(model.get_submodule(path), leaf)
    if not tensor.is_meta:
        return str(tensor.device)
    store, key = store_of(model, name)
    while hasattr(store, "prefix"):
        store, key = store.dataset, store.prefix + key
    if key in getattr(store, "state_dict", store):
        return "cpu"
    return "disk" if key in getattr(store, "index", ()) else None
''')
