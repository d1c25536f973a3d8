"""An adapter with a step that offcheck does not know: `offcheck run examples/own_step.py`."""

from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.utils import align_module_device, has_offloaded_params
from offcheck import Step
from offcheck.adapters.accelerate import Accelerate
from torch import nn


def halve_biases(model: nn.Module) -> None:
    """The operation under test. Yours would be imported."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and layer.bias is not None:
            with align_module_device(layer):
                layer.bias.data = layer.bias / 2
                device = layer.bias.device
                edited = {name: tensor.to("cpu", copy=True) for name, tensor in layer.state_dict().items()}
            # Only the loaded copy has changed, and that is gone now.
            if has_offloaded_params(layer):
                add_hook_to_module(layer, AlignDevicesHook(device, offload=True, weights_map=edited))


class WithOwnStep(Accelerate):
    own_steps = (Step(halve_biases),)
