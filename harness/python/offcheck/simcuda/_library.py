"""Finds, builds and loads the native library for the torch that this interpreter imports."""

import ctypes
import os
import subprocess
from pathlib import Path

BUILD_SCRIPT = Path(__file__).parent / "native" / "build.sh"


class SimulatorError(RuntimeError):
    """Simulated devices cannot be installed, were used without being installed, or lack what CUDA has."""


def unavailable(cause: str) -> SimulatorError:
    """The error for a failed installation: its cause, and a way to go on."""
    return SimulatorError(
        f"cannot simulate CUDA devices: {cause}\n"
        "To run offcheck without simulated devices, pass `--devices cpu`."
    )


class _Usage(ctypes.Structure):
    _fields_ = (("live", ctypes.c_uint64), ("peak", ctypes.c_uint64))


# The result and argument types of the functions in native/c_interface.cpp.
_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "offcheck_simcuda_install": (ctypes.c_char_p, [ctypes.c_int64, ctypes.c_uint64]),
    "offcheck_simcuda_grow_to": (None, [ctypes.c_int64]),
    "offcheck_simcuda_device_usage": (_Usage, [ctypes.c_uint64]),
    "offcheck_simcuda_host_usage": (_Usage, []),
    "offcheck_simcuda_reset_peaks": (None, []),
    "offcheck_simcuda_allocations": (ctypes.c_uint64, []),
    "offcheck_simcuda_traffic": (ctypes.c_uint64, [ctypes.c_uint64]),
    "offcheck_simcuda_fail_allocation": (None, [ctypes.c_uint64]),
    "offcheck_simcuda_disarm": (ctypes.c_bool, []),
    "offcheck_simcuda_set_address_reuse": (None, [ctypes.c_bool]),
    "offcheck_simcuda_hold_freed": (None, [ctypes.c_bool]),
    "offcheck_simcuda_register_host": (ctypes.c_bool, [ctypes.c_void_p, ctypes.c_uint64]),
    "offcheck_simcuda_unregister_host": (ctypes.c_bool, [ctypes.c_void_p]),
    "offcheck_simcuda_track_races": (None, [ctypes.c_bool]),
    "offcheck_simcuda_reset_races": (None, []),
    "offcheck_simcuda_take_races": (ctypes.c_char_p, []),
    "offcheck_simcuda_take_overlaps": (ctypes.c_int, []),
    "offcheck_simcuda_observe": (None, [ctypes.c_bool]),
    "offcheck_simcuda_host_reads_tensor": (None, [ctypes.c_char_p, ctypes.c_void_p, ctypes.c_bool]),
    "offcheck_simcuda_host_reads_storage": (None, [ctypes.c_char_p, ctypes.c_void_p, ctypes.c_uint64]),
}


def load() -> ctypes.CDLL:
    """The library that `OFFCHECK_SIMCUDA_LIB` names, or else the cached one, built if need be."""
    libtorch = _import_libtorch()
    prebuilt = os.environ.get("OFFCHECK_SIMCUDA_LIB")
    # Given a bare file name, the dynamic loader would search its own folders.
    path = Path(prebuilt).absolute() if prebuilt else build(libtorch)
    try:
        library = ctypes.CDLL(str(path))
        for name, (result, arguments) in _SIGNATURES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    except (OSError, AttributeError) as error:
        raise unavailable(f"cannot load {path}: {error}") from error
    return library


def build(libtorch: Path) -> Path:
    """The cached library for this `libtorch_cpu.so`, built if need be."""
    try:
        result = subprocess.run(["sh", BUILD_SCRIPT, libtorch], stdin=subprocess.DEVNULL, capture_output=True)
    except OSError as error:
        raise unavailable(f"cannot run sh: {error}") from error
    if result.returncode != 0:
        message = result.stderr.decode(errors="replace").strip()
        raise unavailable(message or f"the build ended with status {result.returncode}")
    return Path(os.fsdecode(result.stdout.removesuffix(b"\n")))


def _import_libtorch() -> Path:
    """The native library has no search path of its own: it binds to the libtorch that is loaded."""
    try:
        import torch
    except (ImportError, OSError) as error:
        raise unavailable(f"cannot import torch: {error}") from error
    return Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"
