"""An adapter for one operation: `offcheck run examples/infer_map.py`."""

from offcheck import Adapter
from torch import nn


def infer_device_map(model: nn.Module) -> dict[str, str]:
    """The function under test. Yours would be imported."""
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    devices = {name: str(tensor.device) for name, tensor in tensors}
    distinct = set(devices.values())
    return devices if len(distinct) > 1 else {"": min(distinct, default="cpu")}


class InferMap(Adapter):
    name = "infer-map"
    claims = ("single-device-collapse.inferred", "map-valid.covers", "map-valid.matches", "accepts-valid")
    accepts = ("scattered",)  # models whose parts are on different devices

    def infer_map(self, model: nn.Module) -> dict[str, str]:
        return infer_device_map(model)
