"""What peft does with a model of transformers."""

from typing import Any

from peft import LoraConfig, PeftModel, get_peft_model

from offcheck import Adapter, Step, Target, Way
from offcheck.adapters.transformers.real import with_budgets, with_map
from offcheck.models import steps


def add_adapter(model: Any) -> Any:
    # A new LoRA is zero by default, and would change nothing.
    return get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))


def load_adapter(model: Any, fresh: Any, folder: str, budgets: dict[Target, int] | None) -> Any:
    add_adapter(fresh).save_pretrained(f"{folder}/adapter")
    # It dispatches the model again, by default over every device of the machine.
    as_before = {f"base_model.model.{key}": to for key, to in getattr(model, "hf_device_map", {}).items()}
    options = {"max_memory": budgets} if budgets else {"device_map": as_before}
    return PeftModel.from_pretrained(
        model, f"{folder}/adapter", offload_folder=f"{folder}/offload", **options
    )


def merge(model: Any) -> None:
    model.merge_adapter()


def unmerge(model: Any) -> None:
    model.unmerge_adapter()


def merge_and_unload(model: Any) -> Any:
    return model.merge_and_unload()


def unload(model: Any) -> Any:
    return model.unload()


def save_pretrained(model: Any, adapter: Adapter, folder: str) -> Any:
    if isinstance(model, PeftModel):
        adapter.unpromised("nothing is documented for saving an adapter that is offloaded")
    return steps.save_pretrained(model, folder)


_SAVE = (Step(save_pretrained, steps.save_pretrained),)
WAYS = (Way("map", with_map, _SAVE), Way("auto", with_budgets, _SAVE))
_LOAD = Step(load_adapter)
_MERGE = Step(merge, after=_LOAD)
STEPS = (
    Step(add_adapter, unpromised="only loading an adapter is documented for an offloaded model"),
    _LOAD,
    _MERGE,
    Step(unmerge, after=_MERGE),
    Step(merge_and_unload, after=_LOAD),
    Step(unload, after=_LOAD),
)
