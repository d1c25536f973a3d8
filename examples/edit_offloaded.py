"""An edit that is right wherever the weights rest. As a program: python edit_offloaded.py MODEL OUT"""

import sys
from typing import Any

import torch
from accelerate.utils import align_module_device, has_offloaded_params
from transformers import AutoModelForCausalLM


def write(module: Any, name: str, value: torch.Tensor) -> None:
    if has_offloaded_params(module):
        view = module._hf_hook.weights_map
        store = getattr(view.dataset, "state_dict", view.dataset)
        store[view.prefix + name] = value.cpu()
    else:
        getattr(module, name).data.copy_(value)


def ablate(model: Any) -> None:
    for path, module in model.named_modules():
        if path.endswith("mlp.down_proj"):
            with align_module_device(module):
                value = module.weight.detach().clone()
            value[0] = 0
            write(module, "weight", value)


if __name__ == "__main__":
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1], device_map="auto")
    ablate(model)
    model.save_pretrained(sys.argv[2])
