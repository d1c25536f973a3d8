"""The options of each operation. docs/reference/libraries/accelerate.md says what each does."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import accelerate
import torch
from accelerate import big_modeling, hooks
from accelerate.utils import modeling
from packaging.version import Version

from offcheck import Options
from offcheck.adapters.trees import takes

Chosen: TypeAlias = Mapping[str, Any]
"""What one step has chosen."""

UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "KB": 10**3, "MB": 10**6, "GB": 10**9, "Kb": 125}
"""Bytes in each. A small `b` stands for bits."""
# No module is given this key. It contains the one that they are given, which must still be moved.
_SKIP_KEYS = ["x_cache", ["x_cache"]]
_DEVICES = ["str", "torch.device"]
_DTYPES = ["name", "full-name"]


def picked(chosen: Chosen, *names: str) -> dict[str, Any]:
    """Those of the choices that are passed on as they are."""
    return {name: value for name, value in chosen.items() if name in names}


def _taken_by(function: Callable[..., object], **values: Any) -> dict[str, Any]:
    return {name: each for name, each in values.items() if takes(function, name)}


def _if_in(module: object, function: str, **values: Any) -> dict[str, Any]:
    return values if hasattr(module, function) else {}


SINCE_1_0 = Version(accelerate.__version__).major >= 1


def _since_1_0(**values: Any) -> dict[str, Any]:
    """For the spellings and routes that came one by one before then, which no signature shows."""
    return values if SINCE_1_0 else {}


KEEPS_MARKS = Version(accelerate.__version__).release >= (1, 13)

DISPATCH = Options(
    "dispatch",
    **_taken_by(big_modeling.dispatch_model, skip_keys=_SKIP_KEYS, state_dict=[True], main_device=[True]),
    **_taken_by(modeling.set_module_tensor_to_device, non_blocking=[True], clear_cache=[False]),
    **({"marked": [True]} if KEEPS_MARKS else {}),
    **_since_1_0(
        by_tensor=[True],
        one_hook=[True],
        devices=_DEVICES,
        folder=["path", "if-needed", "missing"],
        misuse=[True],
        written=["folder", "index", "safetensors"],
    ),
)
OFFLOAD = Options(
    "offload",
    **_since_1_0(
        via=["align-hook", "on-blocks", "device-per-block", "offload-per-block", "by-hand"],
        device=["int", "str"],
        default_device=[True],
        prepared=[True],
        own_store=[True],
        folder=["path", "missing"],
    ),
)
LOAD = Options(
    "load",
    **_taken_by(
        big_modeling.load_checkpoint_and_dispatch,
        offload_state_dict=[True, False],
        skip_keys=_SKIP_KEYS,
        strict=[True],
        full_state_dict=[False],
    ),
    **_since_1_0(
        skeleton=["empty", "real"],
        include_buffers=[True],
        checkpoint=["folder", "pickle", "pickle-folder", "no-metadata"],
        two_calls=[True],
        keep_in_fp32_modules=[True],
        no_map=[True],
        replan=[True],
        auto_map=["auto", "balanced", "balanced_low_0", "sequential"],
        devices=_DEVICES,
        folder=["path", "if-needed", "missing"],
        dtype=_DTYPES,
    ),
)
PLAN = Options(
    "plan",
    **_taken_by(
        modeling.infer_auto_device_map,
        verbose=[True],
        clean_result=[False],
        offload_buffers=[True],
        fallback_allocation=[True],
    ),
    **_since_1_0(
        strategy=["balanced", "balanced_low_0"],
        unit=list(UNITS),
        special_dtypes=[True],
        one_class=[True],
        dtype=_DTYPES,
    ),
)
FORWARD = Options(
    "forward",
    **_since_1_0(with_hook=["alone", "after-another", "default-device"]),
    **_if_in(
        big_modeling,
        "attach_layerwise_casting_hooks",
        storage_dtype=[torch.float8_e4m3fn, torch.bfloat16],
        skip_classes=[True],
        non_blocking=[True],
    ),
)
REMOVE = Options(
    "remove",
    **_if_in(hooks, "remove_hook_from_submodules", submodules=[True]),
    **_since_1_0(move_first=[True]),
)
ADD_HOOK = Options("add-hook", no_grad=[True], replacing=[True])
LOAD_MODULE = Options("load-module", execution_device=[True], **_since_1_0(elsewhere_first=[True]))
READ_STATE = Options(
    "read-state", **_if_in(modeling, "get_state_dict_from_offload", by_module=["to-cpu", "to-device"])
)
