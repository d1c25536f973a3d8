"""A user's subclass of a built-in adapter, which wraps one operation, withdraws one and adds one."""

from offcheck.adapters.accelerate import Accelerate
from offcheck.adapters.compressed_tensors import CompressedTensors
from offcheck.adapters.diffusers import Diffusers

OTHER_BUILT_INS = (CompressedTensors, Diffusers)


class Mine(Accelerate):
    claims = (*Accelerate.claims, "fails-closed.unchanged")
    accepts = {*Accelerate.accepts} - {"incomplete-map"}
    unwrap = None

    def dispatch(self, model, device_map, main, force, layout):
        super().dispatch(model, device_map, main, force, layout)

    def offload(self, model, module, to, device, layout):
        super().offload(model, module, to, device, layout)

    def validate(self, model):
        for name, parameter in model.named_parameters():
            if parameter.is_meta and self.stored(model, name) is None:
                raise ValueError(f"{name} has no value")
