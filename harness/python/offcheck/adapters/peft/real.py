"""What peft does with a model of transformers."""

from contextlib import suppress
from typing import Any

from peft import PeftModel
from safetensors.torch import load_file, save_file

from offcheck import Adapter, Declined, Step, Target, Way
from offcheck.adapters.transformers.real import plan, with_budgets, with_map
from offcheck.models import steps
from offcheck.models.loras import with_lora

_METHODS = ("method=DoRA", "method=LoHa", "method=LoKr", "method=OFT", "method=IA3")


def add_adapter(model: Any, lora: dict[str, Any] | None, options: dict[str, Any]) -> Any:
    method = options.get("method", "LoRA").upper()
    usual = {"peft_type": method.replace("DORA", "LORA"), "target_modules": "all-linear", "r": 2}
    special: dict[str, dict[str, Any]] = {
        "DORA": {"use_dora": True},
        "IA3": {"feedforward_modules": []},
        "OFT": {"oft_block_size": 0},
    }
    return with_lora(model, usual | special.get(method, {}) if options or not lora else lora)


def as_before(model: Any, budgets: dict[Target, int] | None, folder: str) -> dict[str, Any]:
    """Loading dispatches the model again, by default over every device of the machine."""
    prefix = "" if isinstance(model, PeftModel) else "base_model.model."
    placed = {prefix + key: to for key, to in getattr(model, "hf_device_map", {}).items()}
    return {"offload_folder": f"{folder}/offload"} | (
        {"max_memory": budgets} if budgets else {"device_map": placed}
    )


def load_adapter(
    model: Any,
    fresh: Any,
    folder: str,
    budgets: dict[Target, int] | None,
    lora: dict[str, Any] | None,
    options: dict[str, Any],
) -> Any:
    if isinstance(model, PeftModel):
        raise Declined("it has an adapter already")
    add_adapter(fresh, lora, options).save_pretrained(f"{folder}/adapter")
    return PeftModel.from_pretrained(model, f"{folder}/adapter", **as_before(model, budgets, folder))


def load_second(model: Any, fresh: Any, folder: str, budgets: dict[Target, int] | None) -> None:
    settings = model.active_peft_config.to_dict() | {"r": 4}
    with_lora(fresh, settings).save_pretrained(f"{folder}/adapter")
    model.load_adapter(f"{folder}/adapter", "second", **as_before(model, budgets, folder))


def switch(model: Any) -> None:
    model.set_adapter("default" if model.active_adapter == "second" else "second")


def load_misfit(model: Any, fresh: Any, folder: str, budgets: dict[Target, int] | None) -> None:
    """An adapter with a tensor of the wrong shape is refused, and the user goes on."""
    with_lora(fresh, model.active_peft_config.to_dict()).save_pretrained(f"{folder}/adapter")
    state = load_file(file := f"{folder}/adapter/adapter_model.safetensors")
    save_file({name: value[..., 1:].contiguous() for name, value in state.items()}, file)
    with suppress(RuntimeError, ValueError):
        model.load_adapter(f"{folder}/adapter", "misfit", **as_before(model, budgets, folder))
        raise Declined("the adapter was not refused")
    if "misfit" in model.peft_config:
        model.delete_adapter("misfit")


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
WAYS = (Way("map", with_map, _SAVE), Way("auto", with_budgets, _SAVE, plan=plan))
_LOAD = Step(load_adapter, options=_METHODS)
_ONLY_ONE = "`load_adapter` dispatches the model only for its first adapter"
_SECOND, _MERGE = Step(load_second, after=_LOAD, unpromised=_ONLY_ONE), Step(merge, after=_LOAD)
STEPS = (
    Step(add_adapter, unpromised="only loading an adapter is documented for an offloaded model"),
    _LOAD,
    _MERGE,
    Step(unmerge, after=_MERGE),
    Step(merge_and_unload, after=_LOAD),
    Step(unload, after=_LOAD),
    _SECOND,
    Step(switch, after=_SECOND, unpromised=_ONLY_ONE),
    Step(load_misfit, after=_LOAD, unpromised=_ONLY_ONE),
)
