"""What the engine is told of a real model: the parts that a map may place apart, and what it can do."""

import inspect
from collections.abc import Iterator
from copy import deepcopy
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from offcheck.models import running
from offcheck.models.adapted import operations_of
from offcheck.models.repertoire import GeneratedRepertoire, Repertoire, takes
from offcheck.models.specimen import Specimen, library
from offcheck.models.steps import blocks_of, root_of
from offcheck.networks.values import DTYPES
from offcheck.ways import Way
from offcheck.wire import Json

_FORWARD = ("training", "inputs=cpu", "inputs=other-gpu")
_GENERATE = (
    *("num_beams=3", "do_sample", "do_sample=false", "use_cache=false", "prompt_lookup_num_tokens=2"),
    *("cache_implementation=static", "cache_implementation=offloaded"),
    *("repetition_penalty=1.5", "no_repeat_ngram_size=2", "guidance_scale=1.5", "forbid_tokens"),
    *("assistant=beside", "assistant=other-gpu"),
)
_FORMS = (
    *("shards", "loaded_as=base", "saved_as=base"),
    *(
        "quantization=torchao-int8",
        "quantization=compressed-int8",
        "quantization=bnb-int8",
        "quantization=bnb-nf4",
    ),
)


def choices_in(repertoire: Repertoire) -> Json:
    """All that a user may name, for whichever model."""
    steps = {"forward": (*_FORWARD, "method=NAME"), "decode": (), "generate": _GENERATE}
    steps |= _options_of_steps(repertoire)
    ways = (way.options for way in repertoire.ways.values())
    options = dict.fromkeys(word for words in (*steps.values(), *ways) for word in words)
    return {"names": list(steps), "options": list(options), "forms": _FORMS if repertoire.loads else ()}


def outline_of(opened: Specimen, repertoire: Repertoire, simulated: bool) -> Json:
    model, recipe = opened.model, opened.recipe
    generated = repertoire if isinstance(repertoire, GeneratedRepertoire) else None
    usable = [way for way in repertoire.ways.values() if way.applies(model)]
    ways = [way for way in usable if opened.checkpoint or not takes(way, "checkpoint")]
    is_transformers = hasattr(model, "config_class") and hasattr(model, "can_generate")
    absent = [step.name for step in repertoire.own.values() if not step.applies(model)]
    offered = {name: options for name, options in _options_of_steps(repertoire).items() if name not in absent}
    for step in (each for each in repertoire.own.values() if each.name in offered):
        offered[step.name] = [option for option in step.options if step.suits(model, option)]
    is_small = is_transformers and not generated and not recipe.weights and not recipe.quantization
    return {
        "architecture": type(model).__name__,
        "dtype": next(name for name, dtype in DTYPES.items() if dtype == opened.dtype),
        "recipe": None if generated else recipe.text(),
        "unpromised": list(generated.unpromised.items()) if generated else [],
        "simpler": {it.name: it.simpler for it in generated.kinds.values() if it.simpler}
        if generated
        else {},
        "units": units_of(model),
        **names_of(model),
        "preloads": repertoire.preloads,
        "ways": [described(way, repertoire.preloads and bool(blocks_of(model))) for way in ways],
        "steps": {} if generated else _runs_of(opened, is_transformers) | offered,
        "forms": [it for it in _FORMS if is_small and opened.checkpoint and _can_have(model, it)],
        # Its kernels for CUDA are its own, and need a GPU.
        "cpu_only": simulated
        and any(type(it).__module__.startswith("bitsandbytes") for it in root_of(model).modules()),
        "obstacle": _obstacle(opened, repertoire, usable, ways),
    }


def _runs_of(opened: Specimen, is_transformers: bool) -> Json:
    """The steps that run it, each with its options. A pipeline takes its inputs as it likes."""
    model = opened.model
    methods = [] if opened.recipe.weights else running.methods_of(model, opened.inputs)
    forward = [*_FORWARD, *(f"method={name}" for name in methods)] if isinstance(model, nn.Module) else []
    decodes = is_transformers and library("transformers").can_decode(model)
    return {"forward": forward} | ({"decode": (), "generate": _GENERATE} if decodes else {})


def _options_of_steps(repertoire: Repertoire) -> Json:
    steps = (*(step for way in repertoire.ways.values() for step in way.steps), *repertoire.own.values())
    return {step.name: step.options for step in steps}


def _can_have(model: Any, form: str) -> bool:
    """What a checkpoint lacks is drawn at random, unless it is tied."""
    package = {"torchao": "torchao", "bnb": "bitsandbytes", "compressed": "compressed_tensors"}.get(
        form.removeprefix("quantization=").split("-")[0]
    )
    if package or form == "shards":
        return not package or find_spec(package) is not None
    if model.base_model is model:
        return False
    if form == "loaded_as=base":
        return _stands_alone(model.base_model)
    own, inner = (
        {id(it) for it in each.state_dict(keep_vars=True).values()} for each in (model, model.base_model)
    )
    return own == inner


def _stands_alone(base: Any) -> bool:
    """Whether its class builds no more than this, as BERT's adds a pooler that a head may do without."""
    try:
        with torch.device("meta"):
            return bool(type(base)(deepcopy(base.config)).state_dict().keys() == base.state_dict().keys())
    except Exception:
        # `from_pretrained` builds it just so, and would fail without any offloading.
        return False


def _obstacle(opened: Specimen, repertoire: Repertoire, usable: list[Way], ways: list[Way]) -> str | None:
    if not usable:
        return f"the backend has no way to offload a {type(opened.model).__name__}: try accelerate"
    if not ways:
        return (
            "the backend offloads only as it loads, and no checkpoint gives this model back: try accelerate"
        )
    takes_lora = any("lora" in inspect.signature(step.take).parameters for step in repertoire.own.values())
    if opened.recipe.lora and repertoire.loads and not takes_lora:
        return "it has a LoRA, which the backend has no step to load: try peft"
    return None


def described(way: Way, has_blocks: bool) -> Json:
    kinds = {"device_map": "map", "budgets": "budgets", "to": "tier"}
    steps = [step.name for step in way.steps]
    return {
        "name": way.name,
        "takes": next((kind for parameter, kind in kinds.items() if takes(way, parameter)), "nothing"),
        "steps": steps,
        "repeats": "remove" in steps and takes(way, "model"),
        "needs_accelerator": way.needs_accelerator,
        "preloads": has_blocks and takes(way, "blocks"),
        "promised": way.unpromised is None,
        "offloads": way.offloads,
        "shapes_twin": way.plain is not None,
        "loads": takes(way, "checkpoint"),
        "operations": operations_of(way),
        "before": [step.name for step in way.before],
        "options": list(way.options),
    }


def _declared_ties(root: nn.Module) -> dict[int, int]:
    """By their ids, the tensors that a model means to tie to others. A checkpoint can leave them apart."""
    named = dict(root.named_parameters(remove_duplicate=False))
    declared = getattr(root, "get_expanded_tied_weights_keys", None)
    pairs = declared(all_submodels=True).items() if declared else ()
    return {id(named[name]): id(named[other]) for name, other in pairs if name in named and other in named}


def units_of(model: Any) -> list[Json]:
    """Units that share a tensor have one `group`."""
    units: list[Json] = []
    holders: dict[int, Json] = {}
    counted: set[int] = set()
    tied = _declared_ties(root_of(model))
    for path, kind, tensors in _parts("", root_of(model), blocks_of(model)):
        size = sum(each.nbytes for each in tensors if id(each) not in counted)
        counted.update(map(id, tensors))
        unit: Json = {"path": path, "kind": kind, "bytes": size, "group": len(units)}
        if kind == "layer" and len(getattr(root_of(model).get_submodule(path), "parametrizations", ())) > 0:
            unit["lead"] = size - tensors[-1].nbytes
        units.append(unit)
        joined = {holders.setdefault(tied.get(id(each), id(each)), unit)["group"] for each in tensors} | {
            unit["group"]
        }
        for other in units:
            if other["group"] in joined:
                other["group"] = min(joined)
    return units


def _parts(path: str, module: nn.Module, blocks: list[str]) -> Iterator[tuple[str, str, list[Tensor]]]:
    is_block = type(module).__name__ in blocks
    # A parametrized layer is one layer, though its tensors are in a child.
    if path and (is_block or module._modules.keys() <= {"parametrizations"}):
        if tensors := [*module.parameters(), *module.buffers()]:
            yield path, "block" if is_block else "layer", tensors
        return
    prefix = path and f"{path}."
    for name, tensor in {**module._parameters, **module._buffers}.items():
        if tensor is not None:
            yield prefix + name, "tensor", [tensor]
    for name, child in module._modules.items():
        if child is not None:
            yield from _parts(prefix + name, child, blocks)


def names_of(model: Any) -> Json:
    """Whatever a map may name."""
    root = root_of(model)
    first: dict[int, str] = {}
    tied = _declared_ties(root)
    tensors = [*root.named_parameters(remove_duplicate=False), *root.named_buffers(remove_duplicate=False)]
    return {
        "modules": [name for name, _ in root.named_modules(remove_duplicate=False)],
        "tensors": {
            name: first.setdefault(tied.get(id(tensor), id(tensor)), name) for name, tensor in tensors
        },
    }
