"""What happens between `hello` and its reply, in the order that it must."""

from __future__ import annotations

import gc
import logging
import os
import sys
import warnings
from functools import cache
from typing import TYPE_CHECKING

from offcheck.wire import PROTOCOL, Broken, Json
from offcheck.worker import choices, folders
from offcheck.worker.coverage import log
from offcheck.worker.coverage.scope import Scope
from offcheck.worker.declaration import declare
from offcheck.worker.hiding import hide_listed
from offcheck.worker.loading import load_adapter
from offcheck.worker.redirect import redirect_imports

if TYPE_CHECKING:
    from offcheck.adapter import Adapter
    from offcheck.worker.backend import Backend
    from offcheck.worker.machine import Machine

_ENVIRONMENT = {
    # Thread pools do not survive a fork, and these tensors are too small to gain from one.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TQDM_DISABLE": "1",
    "COMPRESSED_TENSORS_LOG_DISABLED": "true",
    # Otherwise torch 2.15 allocates cuBLAS's workspace in each call, which would count towards a peak.
    "TORCH_CUBLAS_WORKSPACE_CACHE": "1",
}
_UNLESS_SET = {
    # transformers fetches kernels as soon as it sees a GPU.
    "USE_HUB_KERNELS": "0",
    # Otherwise MKL sums in another order for a weight that is mapped from a file.
    "MKL_CBWR": "AUTO",
}
REAL_MODELS = "OFFCHECK_REAL_MODELS"
"""The engine sets this if there will be a fork for each of many real models."""


def start(adapter_name: str, hello: Json) -> tuple[Backend, Json]:
    """Sets up the devices and the library. Returns the backend and its declaration."""
    if hello.get("protocol") != PROTOCOL:
        raise Broken(
            f"the offcheck command speaks protocol {hello.get('protocol')}, but the offcheck package of "
            f"{sys.executable} speaks {PROTOCOL}: install the same release of both"
        )
    adapter, declaration = load(adapter_name, hello["devices"])
    folders.leave_users()
    if path := os.environ.get(log.VARIABLE):
        log.Log(Scope(adapter), path)

    from offcheck.worker.backend import Backend

    return Backend(adapter, set_up_devices(hello["devices"]), declaration), declaration


@cache
def set_up_devices(devices: str) -> Machine:
    """All that does not depend on the library. A parent may have done it."""
    # Collections from here on happen at fixed points, so that addresses and peaks repeat.
    gc.disable()
    import_torch(devices)

    from offcheck.worker.machine import set_up

    # Simulated devices must exist before anything asks torch whether there is a GPU.
    return set_up(devices)


@cache
def load(adapter_name: str, devices: str) -> tuple[Adapter, Json]:
    """All that the workers of one library have in common. A parent may have done it."""
    machine = set_up_devices(devices)
    redirect_imports()
    adapter = load_adapter(adapter_name)
    folders.leave_users()
    declaration = declare(adapter, machine)
    declaration["options"] = choices.declared(adapter, declaration["operations"])

    from offcheck.worker.warm_up import warm_up

    # Looking for garbage among all that was imported would take a quarter as long as importing it.
    gc.freeze()
    warm_up(machine)
    if os.environ.get(REAL_MODELS):
        from offcheck.worker.real.preload import preload

        preload()
    # Some libraries change the filters as they are imported.
    warnings.simplefilter("ignore")
    gc.collect()
    gc.freeze()
    return adapter, declaration


def import_torch(devices: str) -> None:
    os.environ.update(_UNLESS_SET | dict(os.environ) | _ENVIRONMENT)
    hide_listed(sys.path)
    if devices == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    try:
        import torch
    except (ImportError, OSError) as error:
        raise Broken(
            f"{sys.executable} cannot import torch ({error}): install it there, "
            "or choose another interpreter with --python"
        ) from None
    torch.set_num_threads(1)
