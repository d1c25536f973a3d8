"""Other ways to write the same device, folder or dtype, all of which the signatures allow."""

from pathlib import Path
from typing import Any

import torch

from offcheck import DeviceMap
from offcheck.adapters.accelerate.choices import Chosen


def spelt_target(target: Any, chosen: Chosen) -> Any:
    """Only an accelerator has other spellings: `"cpu"` in a map means offloaded, which no device does."""
    if not isinstance(target, int) or "devices" not in chosen:
        return target
    return f"cuda:{target}" if chosen["devices"] == "str" else torch.device("cuda", target)


def spelt_map(device_map: DeviceMap, chosen: Chosen) -> dict[str, Any]:
    if "devices" not in chosen:
        return device_map
    return {name: spelt_target(target, chosen) for name, target in device_map.items()}


def spelt_folder(folder: Path, needed: bool, chosen: Chosen) -> Path | str | None:
    if chosen.get("folder") == "if-needed" and not needed:
        return None
    return folder if chosen.get("folder") == "path" else str(chosen_folder(folder, chosen))


def chosen_folder(folder: Path, chosen: Chosen) -> Path:
    return folder / "not" / "yet" if chosen.get("folder") == "missing" else folder


def spelt_dtype(dtype: torch.dtype | None, chosen: Chosen) -> torch.dtype | str | None:
    if dtype is None or "dtype" not in chosen:
        return dtype
    return str(dtype) if chosen["dtype"] == "full-name" else str(dtype).removeprefix("torch.")
