"""offcheck: a property-based conformance harness for model-weight offloading.

To test a library, subclass `Adapter`. Importing this package does not import torch.
"""

from offcheck.adapter import Adapter
from offcheck.contract import (
    Checkpoint,
    Declined,
    DeviceMap,
    Layout,
    Refusal,
    Refused,
    Step,
    Stored,
    Target,
    Tier,
    UserHook,
)
from offcheck.options import Options
from offcheck.promises import promised, refuses, usual
from offcheck.ways import Generated, Kind, Way

__all__ = [
    "Adapter",
    "Checkpoint",
    "Declined",
    "DeviceMap",
    "Generated",
    "Kind",
    "Layout",
    "Options",
    "Refusal",
    "Refused",
    "Step",
    "Stored",
    "Target",
    "Tier",
    "UserHook",
    "Way",
    "promised",
    "refuses",
    "usual",
]
