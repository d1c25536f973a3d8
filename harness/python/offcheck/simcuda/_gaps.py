"""Makes what real CUDA has and simulated devices lack raise `SimulatorError`.

Any other error would pass for a bug of the library that made the call.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from inspect import getattr_static
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from offcheck.simcuda._library import SimulatorError

# Private, so its stubs are incomplete and change between releases.
_C: Any = torch._C

# By module, the functions and classes that need the driver, or a library that calls it.
_LACKING = {
    "cuda": (
        *("CUDAGraph", "CUDAPluggableAllocator", "MemPool", "clock_rate", "device_memory_used"),
        *("list_gpu_processes", "memory_usage", "power_draw", "temperature", "utilization"),
    ),
    "cuda.memory": ("list_gpu_processes",),
    "cuda.gds": ("GdsFile", "gds_deregister_buffer", "gds_register_buffer"),
    "cuda.green_contexts": (
        *("GreenContext", "SMPartition", "get_num_locality_domains", "is_localization_supported"),
    ),
    "cuda.nccl": (
        *("all_gather", "all_reduce", "broadcast", "init_rank", "reduce", "reduce_scatter", "unique_id"),
    ),
    "cuda.tunable": ("mgpu_tune_gemm_in_file", "tune_gemm_in_file"),
    "accelerator": ("Graph", "get_device_capability"),
}
_BINDINGS = ("_cuda_", "_cudnn_", "_host_", "_broadcast", "_gather", "_scatter")


def report_as_our_own() -> None:
    """Call this before replacing the bindings that can be simulated."""
    _operators()
    for name, binding in list(vars(_C).items()):
        if name.startswith(_BINDINGS) and not isinstance(binding, type):
            setattr(_C, name, _if_it_fails(binding, f"torch._C.{name}"))
    for path, names in _LACKING.items():
        module = vars(import_module(f"torch.{path}"))
        # An older torch has only some.
        for name in module.keys() & names:
            module[name] = _disabled(module[name], f"torch.{path}.{name}")
    _report_inductor()


def _disabled(original: object, what: str) -> object:
    """A class stays itself, for `isinstance` and for those who have imported it."""
    if not isinstance(original, type):
        return missing(what)
    for name in dir(original):
        needs_no_instance = isinstance(getattr_static(original, name), classmethod | staticmethod)
        if name == "__new__" or (needs_no_instance and not name.startswith("_")):
            setattr(original, name, staticmethod(missing(what)))
    return original


def runtime(**simulated: object) -> SimpleNamespace:
    """What `torch.cuda.cudart()` returns. It has the real one's names, since libraries look for them."""
    real = vars(_C._cudart) if hasattr(_C, "_cudart") else {}
    lacking = {
        name: each if isinstance(each, type) else missing(name)
        for name, each in real.items()
        if name.startswith("cuda")
    }
    return SimpleNamespace(**lacking | simulated)


def _report(what: str) -> NoReturn:
    raise SimulatorError(f"simulated CUDA devices lack {what}")


def missing(what: str) -> Callable[..., NoReturn]:
    return lambda *_args, **_kwargs: _report(what)


def _if_it_fails(binding: Callable[..., Any], what: str) -> Callable[..., Any]:
    """Some bindings only keep a setting, and work without a driver."""

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return binding(*args, **kwargs)
        except RuntimeError:
            _report(what)

    return call


@cache  # An operator lasts only as long as its library.
def _operators() -> object:
    """The operator through which `native/gaps.cpp` raises."""
    library: Any = torch.library
    operators = library.Library("offcheck_simcuda", "FRAGMENT")
    operators.define("gap(str what) -> ()")
    operators.impl("gap", _report, "CompositeExplicitAutograd")
    return operators


def _report_inductor() -> None:
    """It writes Triton kernels, which need the driver."""
    backend: Any = torch._TorchCompileInductorWrapper
    compile_graph = backend.__call__

    def compile_for_the_host(self: object, graph: object, inputs: list[object], **options: Any) -> Any:
        if any(isinstance(each, torch.Tensor) and each.is_cuda for each in inputs):
            _report("Inductor, the default backend of `torch.compile`")
        return compile_graph(self, graph, inputs, **options)

    backend.__call__ = compile_for_the_host
