"""peft's LoRA, on a model that transformers has offloaded."""

from collections.abc import Collection
from pathlib import Path

import peft
import torch
from torch import nn

from offcheck import Declined, DeviceMap, Layout
from offcheck.adapters.peft.real import STEPS
from offcheck.adapters.transformers import Transformers
from offcheck.adapters.transformers.real import WITH_A_MAP


class Peft(Transformers):
    """peft offloads nothing itself, and a tree's exact oracle knows no adapter.

    So each load is followed by what must change nothing: a new LoRA, which is zero, is put on every
    layer and then taken out.
    """

    name = "peft"
    version = peft.__version__
    packages: Collection[str] = ("peft", "transformers", "accelerate")
    own_steps = STEPS
    _ways = WITH_A_MAP

    def load(
        self,
        model: nn.Module,
        checkpoint: Path,
        device_map: DeviceMap,
        main: torch.device,
        dtype: torch.dtype | None,
        layout: Layout,
    ) -> nn.Module:
        layers = [name for name, each in model.named_modules() if name and isinstance(each, nn.Linear)]
        if not layers:
            raise Declined("a LoRA needs a linear layer below the root")
        loaded = super().load(model, checkpoint, device_map, main, dtype, layout)
        adapted = peft.get_peft_model(loaded, peft.LoraConfig(r=2, target_modules=layers))
        merged: nn.Module = adapted.merge_and_unload()
        return merged
