"""Makes any module a `PreTrainedModel`, written as transformers asks, with its names unchanged."""

import re
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from offcheck.adapters.trees import owner

# Before release 5 the library tied only embeddings, and a model bound any other tie itself.
DECLARES_TIES = not transformers.__version__.startswith("4.")

# The first load builds a large table, which every fork would build again. What fails here fails there too.
with suppress(Exception):
    import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("")


def pretrained_class(root: type) -> Any:
    """A wrapper around the module would put a prefix before every name, so this takes the module's place."""

    class Pretrained(root, PreTrainedModel):  # type: ignore[misc]
        base_model_prefix = "base"

        def __init__(self, config: Any, module: nn.Module, ties: dict[str, str]) -> None:
            PreTrainedModel.__init__(self, config)
            self.post_init()  # While it is empty, or this would overwrite the module's weights.
            self.__dict__.update(vars(module))
            self._tied_weights_keys = {f"^{re.escape(a)}$": f"{re.escape(b)}$" for a, b in ties.items()}
            self.all_tied_weights_keys = ties

        if not DECLARES_TIES:

            def _tie_weights(self) -> None:
                for later, first in getattr(self, "all_tied_weights_keys", {}).items():
                    setattr(*owner(self, later), self.get_parameter(first))

        def get_input_embeddings(self) -> nn.Module:
            return nn.Identity()  # It takes no tokens.

        def _init_weights(self, module: nn.Module) -> None:
            # No checkpoint has the non-persistent buffers, so a model computes them here.
            for name, value in vars(module).pop("initial_buffers", {}).items():
                module._buffers[name].copy_(value)  # type: ignore[union-attr]

    Pretrained.__name__ = root.__name__
    return Pretrained


def tied_names(model: nn.Module) -> dict[str, str]:
    """For each later name of a parameter, its first."""
    first: dict[Tensor, str] = {}
    names = model.named_parameters(remove_duplicate=False)
    return {name: first[tensor] for name, tensor in names if first.setdefault(tensor, name) != name}


def as_pretrained(model: nn.Module) -> Any:
    """The model, or a `PreTrainedModel` that has its very children and tensors."""
    if isinstance(model, PreTrainedModel):
        return model
    return pretrained_class(type(model))(
        PretrainedConfig(tie_word_embeddings=DECLARES_TIES), model, tied_names(model)
    )


def from_pretrained(skeleton: nn.Module, folder: Path, dtype: torch.dtype | None, **options: Any) -> Any:
    """Loads into a skeleton, once that is as a constructor would leave it: untied, and in `dtype`."""
    ties = tied_names(skeleton)
    for module in skeleton.modules():
        initial = vars(module)["initial_buffers"] = {}
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is None:
                continue
            if name in module._non_persistent_buffers_set:
                initial[name] = tensor
                continue
            empty = torch.empty_like(
                tensor, device="meta", dtype=dtype if tensor.is_floating_point() else None
            )
            setattr(
                module,
                name,
                nn.Parameter(empty, tensor.requires_grad) if name in module._parameters else empty,
            )
    # A saved configuration records the model's dtype.
    floats = (each.dtype for each in skeleton.parameters() if each.is_floating_point() and each.itemsize > 1)
    config = PretrainedConfig(tie_word_embeddings=DECLARES_TIES, dtype=next(floats, torch.float32))
    return pretrained_class(type(skeleton)).from_pretrained(
        str(folder), skeleton, ties, config=config, dtype=dtype or "auto", **options
    )
