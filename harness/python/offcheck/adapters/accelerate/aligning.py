"""Loading one offloaded module at a time, outside a forward."""

from typing import Any

import torch
from accelerate.utils import modeling
from torch import Tensor, nn

from offcheck import promised
from offcheck.adapters.accelerate_store import is_chained, offloading_hook
from offcheck.adapters.trees import own_tensors


def runs_on(module: nn.Module) -> Any:
    """`None` unless the helpers can tell too: to them, any other placeholder is a tensor to move."""
    if hook := offloading_hook(module):
        return None if is_chained(module) else hook.execution_device
    devices = {each.device for each in own_tensors(module).values()}
    return devices.pop() if len(devices) == 1 and torch.device("meta") not in devices else None


def visit_the_cpu(module: nn.Module) -> None:
    """What follows shows whether everything was put back."""
    with modeling.align_module_device(module, "cpu"):
        there = all(parameter.is_cpu for parameter in module.parameters(recurse=False))
    promised(there, "align_module_device", "put the parameters on the device that it is given")


@torch.no_grad()
def read_by_module(model: nn.Module, to_device: bool) -> dict[str, Tensor]:
    """Fills in the placeholders of a state dict. Parents go first, as they put back those of children."""
    # It takes the name of any tensor of the module's, and can tell only a module that has a name.
    state = model.state_dict(prefix="model.")
    for path, module in model.named_modules(prefix="model", remove_duplicate=False):
        if hook := offloading_hook(module):
            where = [hook.execution_device] if to_device else []
            modeling.get_state_dict_from_offload(module, f"{path}.weight", state, *where)
    return {name.removeprefix("model."): value for name, value in state.items()}
