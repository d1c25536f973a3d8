"""Makes `torch.cuda` run on the simulated devices.

Its private bindings call the CUDA driver, or are absent from a CPU build. With those replaced by torch's
device-neutral ones, its own Python runs unchanged.
"""

import ctypes
import os
from types import SimpleNamespace
from typing import Any

import torch

from offcheck.simcuda import _gaps, _streams
from offcheck.simcuda._library import unavailable

# Private, so its stubs are incomplete and change between releases.
_C: Any = torch._C

_CUDA_DEVICE_TYPE = 1  # c10::DeviceType::CUDA

# No GPU that torch supports has less. transformers takes 1.2 GiB off the total, and allocates up to the rest.
_LEAST_TOTAL = 2 << 30

_INVALID_VALUE, _ALREADY_REGISTERED, _NOT_REGISTERED = 1, 712, 713  # of cudaError_t
_ERRORS = {
    0: "no error",
    _INVALID_VALUE: "invalid argument",
    _ALREADY_REGISTERED: "part or all of the requested memory range is already mapped",
    _NOT_REGISTERED: "pointer does not correspond to a registered memory region",
}


def attach(library: ctypes.CDLL, count: int, capacity: int) -> None:
    """Point `torch.cuda` at the native library's devices, and check that it sees them."""
    try:
        _gaps.report_as_our_own()
        _replace_bindings(count)
        _streams.replace()
        _answer_for_cudnn()
        _replace_module_state(library, count, capacity)
        _allow_device_storages()
        _self_test(count, capacity)
    except Exception as error:
        raise unavailable(f"the self-test failed on torch {torch.__version__}: {error!r}") from error
    # OpenMP's threads do not survive a fork, and a child that tried to use them would wait for ever.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def recount(count: int) -> None:
    """Tell `torch.cuda` that the native library now has so many devices."""
    _C._cuda_getDeviceCount = lambda: count
    vars(torch.cuda).update(_cached_device_count=count, default_generators=(torch.default_generator,) * count)


def _nothing_to_do(*_arguments: object) -> None:
    """Simulated devices have no driver to start, and keep no time."""


def _current_stream(index: int) -> tuple[int, int, int]:
    stream = _C._accelerator_getStream(index)
    return stream.stream_id, stream.device_index, stream.device_type


def _exchange_device(index: int) -> int:
    return -1 if index < 0 else int(_C._accelerator_exchangeDevice(index))


def _replace_bindings(count: int) -> None:
    bindings = {
        "init": _nothing_to_do,
        "emptyCache": _C._accelerator_emptyCache,
        "synchronize": lambda: _C._accelerator_synchronizeDevice(_C._accelerator_getDeviceIndex()),
        "ipc_collect": _nothing_to_do,
        "sleep": _nothing_to_do,
        "hasPrimaryContext": lambda _index: True,
        "getMemoryFraction": lambda _index: 1.0,
        "getDeviceCount": lambda: count,
        "getDevice": _C._accelerator_getDeviceIndex,
        "setDevice": _C._accelerator_setDeviceIndex,
        "canDeviceAccessPeer": lambda _device, _peer: True,
        "getArchFlags": lambda: "sm_80",
        "memoryStats": _C._accelerator_getDeviceStats,
        "resetPeakMemoryStats": _C._accelerator_resetPeakStats,
        "resetAccumulatedMemoryStats": _C._accelerator_resetAccumulatedStats,
        "getCurrentStream": _current_stream,
        "getCurrentRawStream": lambda _index: 0,  # torch._dynamo imports it
        "getDefaultStream": lambda index: (0, index, _CUDA_DEVICE_TYPE),
        "setStream": lambda **ids: _C._accelerator_setStream(torch.Stream(**ids)),
        "isCurrentStreamCapturing": lambda: False,
    }
    for name, binding in bindings.items():
        setattr(_C, f"_cuda_{name}", binding)
    # This module took its own reference on import.
    vars(torch.cuda.graphs)["_cuda_isCurrentStreamCapturing"] = _C._cuda_isCurrentStreamCapturing
    # torch then adds and copies without NCCL.
    vars(torch.cuda.nccl)["is_available"] = lambda tensors: False
    # Attention always runs as it does on the CPU.
    for kind in ("flash", "mem_efficient", "cudnn"):
        setattr(_C, f"_can_use_{kind}_attention", lambda *_arguments: False)


def _answer_for_cudnn() -> None:
    """Python is told the version that torch was built with. No operator picks cuDNN all the same."""
    if cudnn := getattr(_C, "_cudnn", None):
        major, minor, patch = version = cudnn.getCompileVersion()
        cudnn.getRuntimeVersion = lambda: version
        cudnn.getVersionInt = lambda: major * 10_000 + minor * 100 + patch


def _runtime(library: ctypes.CDLL) -> SimpleNamespace:
    """The calls of `torch.cuda.cudart()` that are simulated."""
    error = _C._cudart.cudaError if hasattr(_C, "_cudart") else int

    def register(start: int, size: int, _flags: int) -> object:
        if start <= 0 or size <= 0:
            return error(_INVALID_VALUE)
        return error(0 if library.offcheck_simcuda_register_host(start, size) else _ALREADY_REGISTERED)

    def unregister(start: int) -> object:
        return error(0 if library.offcheck_simcuda_unregister_host(start) else _NOT_REGISTERED)

    def memory_info(index: int) -> tuple[int, int]:
        """A small device looks like a real one that other programs have nearly filled."""
        free, capacity = _C._accelerator_getMemoryInfo(index)
        return free, max(capacity, _LEAST_TOTAL)

    return _gaps.runtime(
        cudaMemGetInfo=memory_info,
        cudaHostRegister=register,
        cudaHostUnregister=unregister,
        cudaGetErrorString=lambda code: _ERRORS.get(int(code), "unrecognized error code"),
    )


def _replace_module_state(library: ctypes.CDLL, count: int, capacity: int) -> None:
    def properties(index: int) -> SimpleNamespace:
        # Libraries divide by these and choose kernels by them, so they are those of an A100.
        return SimpleNamespace(
            name="offcheck simulated device",
            uuid=f"offcheck-simulated-{index}",
            major=8,  # the first generation with bfloat16
            minor=0,
            total_memory=capacity,
            gcnArchName="offcheck simulated device",
            multi_processor_count=108,
            is_integrated=0,
            is_multi_gpu_board=0,
            clock_rate=1_410_000,
            memory_clock_rate=1_215_000,
            memory_bus_width=5120,
            L2_cache_size=40 << 20,
            warp_size=32,
            max_threads_per_block=1024,
            max_threads_per_multi_processor=2048,
            regs_per_multiprocessor=65_536,
            shared_memory_per_block=48 << 10,
            shared_memory_per_block_optin=163 << 10,
            shared_memory_per_multiprocessor=164 << 10,
            pci_domain_id=0,
            pci_bus_id=index + 1,
            pci_device_id=0,
        )

    vars(torch.cuda).update(
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        _cached_device_count=count,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=lambda index: _exchange_device(index),  # torch._dynamo wants two objects
        _get_device_properties=properties,
        _cudart=_runtime(library),
        default_generators=tuple(map(torch.ops.offcheck_simcuda.default_generator, range(count))),
    )


def _allow_device_storages() -> None:
    """deepcopy and torch.load need CUDA storages, which torch makes and resizes only with the driver."""
    construct, resize = _C.StorageBase.__new__, _C.StorageBase.resize_

    def new_storage(cls: type, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        if device is None:
            return construct(cls, *args, **kwargs)
        if torch.device(device).type != "cuda":
            return construct(cls, *args, device=device, **kwargs)
        # A size or a sequence of bytes. A detour over the host would show in its counters.
        content = args[0] if args else kwargs.get("size", kwargs.get("sequence", 0))
        create = torch.empty if isinstance(content, int) else torch.tensor
        return create(content, dtype=torch.uint8, device=device).untyped_storage()

    def resize_storage(storage: Any, size: int) -> Any:
        (torch.ops.offcheck_simcuda.resize_storage if storage.is_cuda else resize)(storage, size)
        return storage

    storage_type: Any = torch.UntypedStorage
    storage_type.__new__ = staticmethod(new_storage)
    storage_type.resize_ = resize_storage


def _self_test(count: int, capacity: int) -> None:
    """Check Python's view of the devices. The native library has checked the devices themselves."""
    last = count - 1
    with torch.cuda.device(last):
        tensor = torch.ones(3, device="cuda")
        checks = {
            "torch.cuda.is_available": torch.cuda.is_available(),
            "torch.cuda.device_count": torch.cuda.device_count() == count,
            "torch.cuda.device": tensor.device.index == last,
            "torch.cuda.current_stream": torch.cuda.current_stream().device == tensor.device,
            "torch.cuda.memory_allocated": torch.cuda.memory_allocated() > 0,
            "torch.cuda.mem_get_info": torch.cuda.mem_get_info()[0] < capacity,
            "Tensor.tolist": (tensor + tensor).tolist() == [2, 2, 2],
        }
    if wrong := [name for name, holds in checks.items() if not holds]:
        raise RuntimeError(f"wrong answers from {', '.join(wrong)}")
