"""peft's LoRA, on a model that transformers has offloaded."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import peft
import torch
from torch import nn

from offcheck import Adapter, Declined, DeviceMap, Layout, Target
from offcheck.adapters.peft.real import STEPS, WAYS
from offcheck.adapters.transformers import Transformers
from offcheck.adapters.transformers.pretrained import tied_names
from offcheck.adapters.trees import target_of, ties

# Earlier ones do not know `target_modules="all-linear"`.
SUPPORTED_RELEASES = {"peft": ">=0.8.0"}


class Peft(Transformers):
    """peft offloads nothing itself, and a tree's exact oracle knows no adapter.

    So each load is followed by what must change nothing: a new LoRA, which is zero, is put on one
    layer and then merged into it.
    """

    name = "peft"
    version = peft.__version__
    packages: Collection[str] = ("peft", "transformers", "accelerate")
    offloading_code: Collection[str] = ("peft/utils/integrations.py", "peft/tuners/tuners_utils.py")
    own_steps = STEPS
    ways = WAYS
    offloads = False
    # These would only show bugs of transformers' again.
    claims: Collection[str] = tuple(each for each in Transformers.claims if each != "map-valid.covers")
    rejects: Collection[str] = (*Transformers.rejects, "offloaded-tie", "non-contiguous")
    declines: Collection[str] = (
        *Transformers.declines,
        *("load no-free-linear", "load absent-key", "plan tie", "plan root-tensor", "plan inner-tensor"),
    )

    def load(
        self,
        model: nn.Module,
        checkpoint: Path,
        device_map: DeviceMap,
        main: torch.device,
        dtype: torch.dtype | None,
        layout: Layout,
    ) -> nn.Module:
        offloading = {"disk"} if main.type == "cpu" else {"cpu", "disk"}
        # A planned map is not held to `rejects`.
        if not device_map.keys() <= dict(model.named_modules()).keys():
            raise Declined("transformers cannot always load by a map that names a tensor")
        if any(target_of(device_map, name) in offloading for name in tied_names(model)):
            raise Declined("transformers cannot always load or save an offloaded tie")
        if len(offloading.intersection(device_map.values())) > 1:
            reason = "with both tiers in use, merging is tested only after `PeftModel.from_pretrained`"
            self.unpromised(reason, "accepts-valid", "map-valid.runs")
        layer = _first_untied_linear(model)
        loaded = super().load(model, checkpoint, device_map, main, dtype, layout)
        adapted = peft.get_peft_model(loaded, peft.LoraConfig(r=2, target_modules=re.escape(layer)))
        merged: nn.Module = adapted.merge_and_unload()
        return merged

    if Transformers.plan is not Adapter.plan:

        def plan(
            self, model: nn.Module, budgets: dict[Target, int], no_split: list[str], dtype: torch.dtype | None
        ) -> Any:
            try:
                return super().plan(model, budgets, no_split, dtype)
            except IndexError:
                raise Declined("the planner is transformers', and fails on these ties") from None


def _first_untied_linear(model: nn.Module) -> str:
    """peft warns against merging into a tie."""
    tied = {module for group in ties(model) for module, _ in group}
    for name, module in model.named_modules():
        if name and isinstance(module, nn.Linear) and module not in tied:
            return str(name)
    raise Declined("a LoRA needs an untied linear layer below the root")
