"""The imports and small functions that a script gets if it names them."""

import re


def by_name(source: str) -> dict[str, str]:
    """Splits definitions, which two empty lines separate, and gives each under the name it defines."""
    blocks = source.strip().split("\n\n\n")
    return {re.findall(r"^(?:def |class )?(\w+)", block)[0]: block for block in blocks}


STANDARD_MODULES = (
    "collections",
    "contextlib",
    "copy",
    "faulthandler",
    "functools",
    "gc",
    "json",
    "os",
    "sys",
    "tempfile",
    "traceback",
)

IMPORTS = {
    "nn": "torch",
    "tree_leaves": "torch.utils._pytree",
    "tree_map": "torch.utils._pytree",
    "load_file": "safetensors.torch",
    "save_file": "safetensors.torch",
}

HELPERS = by_name('''
Packed = collections.namedtuple("Packed", "x")


def unpack(x):
    return tree_leaves(x)[0]


def residual(x, y):
    return x.to(y.device) + y


def has(module, path):
    for name in path.split("."):
        module = getattr(module, name, None)
    return module is not None


def shifted(amount, args, kwargs):
    return tree_map(lambda x: x + amount, (args, kwargs))


def data_parallel(module):
    """As on a machine without GPUs, where it only calls its module."""
    wrapper = nn.DataParallel(nn.Identity(), device_ids=[0])
    wrapper.module, wrapper.device_ids = module, []
    return wrapper


def compiled(module):
    torch.compiler.set_stance("force_eager")  # only the wrapper matters here
    return torch.compile(module, backend="eager")


def unwrapped(module):
    while isinstance(module, nn.DataParallel) or "_orig_mod" in module._modules:
        (module,) = module.children()
    for name, child in module._modules.items():
        module._modules[name] = None if child is None else unwrapped(child)
    return module


def skeleton(model):
    """A copy whose parameters are meta, and still tied."""
    meta = {id(p): nn.Parameter(p.to("meta"), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, meta)


def same(a, b):
    if a is None or b is None or a.is_meta or (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return torch.equal(a.cpu().double(), b.cpu().double())


def role_of(module, name):
    if module._parameters.get(name) is not None:
        return "a parameter"
    if module._buffers.get(name) is None:
        return "no such tensor"
    return "a non-persistent" if name in module._non_persistent_buffers_set else "a buffer"


def additions(module):
    """The hooks and wrappers on a module."""
    own = lambda name, value: getattr(value, "__func__", None) is getattr(type(module), name, ...)
    found = [name for name, value in vars(module).items() if callable(value) and not own(name, value)]
    found += [name for name, value in vars(module).items() if name.endswith("_hooks") and value]
    return found + [name for name in ("_parameters", "_buffers") if not isinstance(vars(module)[name], dict)]


def target_of(device_map, name):
    while name and name not in device_map:
        name = name.rpartition(".")[0]
    target = device_map.get(name)
    return f"cuda:{target}" if isinstance(target, int) else target and str(target)


def input_device(device_map):
    """A model on one device has no hook that would move its input."""
    targets = {target_of(device_map, name) for name in device_map}
    return targets.pop() if len(targets) == 1 and targets != {"disk"} else "cpu"


def files_in(folder):
    return [os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names]


def contents(folder):
    return {file: open(file, "rb").read() for file in files_in(folder)}


def allocated(device, when="current"):
    """Bytes as requested, and not as the allocator rounds them."""
    gc.collect()
    return torch.cuda.memory_stats(device).get(f"requested_bytes.all.{when}", 0)
''')
