"""Signs that a library has attached itself to a module, read without knowing the library."""

from collections import OrderedDict
from itertools import compress
from types import MethodType

from torch import nn
from torch._dynamo.eval_frame import OptimizedModule

from offcheck.networks.build import CONTAINERS
from offcheck.networks.graph import Graph, is_rewritten
from offcheck.networks.modules import PROGRAM, Block
from offcheck.networks.wrappers import Uncompiled

_TORCH_CLASSES = {*CONTAINERS.values(), nn.DataParallel, OptimizedModule}
_BARE = vars(nn.Module())
_NATIVE_HOOKS = [name for name in _BARE if name.endswith("_hooks")]


def signs(module: nn.Module) -> list[str]:
    """A word on each hook or wrapper that the module has, and was not built with."""
    state, cls = vars(module), type(module)
    found = []
    for name in ("_parameters", "_buffers"):
        if (holder := type(state.get(name))) not in (dict, OrderedDict):
            found.append(f"{name} is a {holder.__name__}")
    if isinstance(module, Graph):
        if is_rewritten(module):
            found.append("function nodes are wrapped")
    elif cls not in _TORCH_CLASSES and cls.__module__ != Block.__module__:
        found.append(f"its class is {cls.__name__}")
    # A user's hook is attached by the same means as the library's, and cannot be told from one.
    if PROGRAM not in state or not state[PROGRAM].user_hooks:
        found += filter(state.get, _NATIVE_HOOKS)
        callables = compress(state, map(callable, state.values()))
        found += [name for name in callables if _is_foreign(module, name, state[name])]
    return found


def _is_foreign(module: nn.Module, name: str, value: object) -> bool:
    if value is Uncompiled or isinstance(value, Uncompiled):
        return False
    # Libraries undo a patch by assigning the method that they saved, which changes no behaviour.
    if isinstance(value, MethodType) and value.__self__ is module:
        return value.__func__ is not getattr(type(module), name, None)
    return True
