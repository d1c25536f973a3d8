"""A LoRA that is on a model while it is offloaded. Unloading it makes the library build its groups again."""

import re

from diffusers.loaders import PeftAdapterMixin
from diffusers.utils import USE_PEFT_BACKEND
from torch import nn

from offcheck.adapters.trees import shared_modules

if USE_PEFT_BACKEND:
    import peft


def add(model: nn.Module) -> bool:
    """Puts one on the first linear layer that has a single name. Returns whether there is such a layer."""
    shared = shared_modules(model)
    for name, module in model.named_modules():
        if name and isinstance(module, nn.Linear) and module not in shared:
            trainable = [each for each in model.parameters() if each.requires_grad]
            peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=re.escape(name)), model)
            # peft freezes the rest of the model, which the step does not ask for.
            for parameter in trainable:
                parameter.requires_grad_(True)
            return True
    return False


def unload(model: nn.Module) -> None:
    PeftAdapterMixin.unload_lora(model)
