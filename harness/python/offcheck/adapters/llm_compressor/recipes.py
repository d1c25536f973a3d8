"""From a case's options to the modifiers of a recipe, and what those are meant to do to a model."""

import math
from contextlib import suppress
from importlib import import_module
from typing import Any

import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, preset_name_to_scheme

from offcheck import Declined

_HOMES = ("transform", "gptq", "quantization", "pruning", "smoothquant", "awq")
_MODIFIERS = {
    "transform=smoothquant": "SmoothQuantModifier",
    "transform=awq": "AWQModifier",
    "transform=spinquant": "SpinQuantModifier",
    "transform=spinquant-online": "SpinQuantModifier",
    "transform=quip": "QuIPModifier",
    "sparsity=sparsegpt": "SparseGPTModifier",
    "sparsity=wanda": "WandaPruningModifier",
    "sparsity=reap": "REAPPruningModifier",
}
# The modules that list the architectures for which a transform knows the layers.
_REGISTRIES = {
    "smoothquant": ("transform.smoothquant.utils", "smoothquant.utils"),
    "awq": ("transform.awq.mappings", "awq.mappings"),
    "spinquant": ("transform.spinquant.mappings",),
}
_TOWERS = "re:.*(vision|visual|audio|multi_modal).*"
_ROUTERS = r"re:.*\.(gate|router|shared_expert_gate)$"
_FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False, "symmetric": True}


def modifiers_in(*paths: str) -> dict[str, Any]:
    """The names in those of these modules that the release has. The first goes before the others."""
    found: dict[str, Any] = {}
    for path in paths:
        with suppress(ModuleNotFoundError):
            found = vars(import_module(f"llmcompressor.modifiers.{path}")) | found
    return found


def modifier(name: str) -> Any:
    """They have moved between releases, and come and gone."""
    return next((found[name] for home in _HOMES if name in (found := modifiers_in(home))), None)


def offered() -> list[str]:
    schemes = ("FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W4A16", "W4A16_ASYM", "NVFP4")
    return [
        *(word for word, name in _MODIFIERS.items() if modifier(name)),
        *("gptq", "cache=kv", "cache=attention", "also=embeddings", "also=towers"),
        *(f"scheme={name}" for name in schemes),
    ]


def scheme_of(options: dict[str, Any]) -> str | None:
    """A transform, a sparsity or a cache stands alone unless the case names a scheme."""
    if "scheme" in options:
        return str(options["scheme"])
    if "gptq" in options or options.get("transform") == "awq":
        return "W4A16"
    stands_alone = options.keys() & {"transform", "sparsity", "cache"} and "also" not in options
    return None if stands_alone else "FP8_DYNAMIC" if options.get("pipeline") == "datafree" else "FP8"


def needs_data(options: dict[str, Any]) -> bool:
    calibrated = options.keys() & {"gptq", "sparsity", "cache"} or scheme_of(options) in ("FP8", "NVFP4")
    return bool(calibrated) or options.get("transform") in ("smoothquant", "awq")


def fitted(name: str, targets: list[str], model: Any) -> Any:
    """A preset, with groups that are small enough for a shrunk model."""
    scheme = preset_name_to_scheme(name, targets)
    widths = (each.in_features for each in model.modules() if isinstance(each, torch.nn.Linear))
    size = max(math.gcd(128, *widths), 16)
    for arguments in filter(None, (scheme.weights, scheme.input_activations)):
        if arguments.group_size:
            arguments.group_size = min(arguments.group_size, size)
        if arguments.block_structure:
            arguments.block_structure = [size, size]
    return scheme


def quantization_of(model: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The arguments of the modifier that quantizes layers and caches, or none if neither is quantized."""
    groups, cache = {}, options.get("cache")
    if scheme := scheme_of(options):
        groups["layers"] = fitted(scheme, ["Linear"], model)
    if cache == "attention":
        targets = [r"re:(?!.*(vision|visual|audio)).*\.self_attn$"]
        groups["attention"] = QuantizationScheme(targets=targets, input_activations=QuantizationArgs(**_FP8))
    given: dict[str, Any] = {"config_groups": groups} if groups else {}
    given |= {"kv_cache_scheme": QuantizationArgs(**_FP8)} if cache == "kv" else {}
    return given and given | {"ignore": ignored(options)}


def ignored(options: dict[str, Any]) -> list[str]:
    return ["re:.*lm_head$", _ROUTERS, *[_TOWERS] * (options.get("also") != "towers")]


def recipe_of(model: Any, options: dict[str, Any]) -> list[Any]:
    recipe, quantization = [], quantization_of(model, options)
    block = {"transform_block_size": 16}
    settings: dict[str, dict[str, Any]] = {
        "smoothquant": {"smoothing_strength": 0.8},
        "awq": {"n_grid": 12, "duo_scaling": False},
        "spinquant": block,
        "spinquant-online": block | {"rotations": ["R1", "R2", "R3", "R4"]},
        "quip": block | {"rotations": ["v", "u"], "ignore": ignored({})},
        "reap": {"sparsity": 0.25},
    }
    for kind in ("transform", "sparsity"):
        if name := options.get(kind):
            two_of_four: dict[str, Any] = {"sparsity": 0.5, "mask_structure": "2:4", "ignore": ignored({})}
            cls, given = modifier(_MODIFIERS[f"{kind}={name}"]), settings.get(name, two_of_four)
            # AWQ once did the quantizing too.
            if "config_groups" in cls.model_fields:
                if options.keys() & {"gptq", "sparsity"}:
                    raise Declined("in this release AWQ quantizes, so no other modifier can follow it")
                given, quantization = given | quantization, {}
            recipe.append(cls(**given))
    if quantization:
        recipe.append(
            modifier("GPTQModifier" if "gptq" in options else "QuantizationModifier")(**quantization)
        )
    if options.get("also") == "embeddings":
        both = fitted("W4A16", ["re:.*embed_tokens$", "re:.*lm_head$"], model)
        recipe.append(modifier("QuantizationModifier")(config_groups={"embeddings": both}))
    return recipe


def changes_of(options: dict[str, Any]) -> list[str]:
    """Patterns for the tensors that each part of the recipe has to write."""
    transform = options.get("transform", "")
    wanted = {
        "*weight_scale": scheme_of(options),
        "*input_scale": scheme_of(options) == "FP8",
        "*.k_scale": "cache" in options,
        "*.v_scale": "cache" in options,
        "*.q_scale": options.get("cache") == "attention",
        "*embed_tokens.weight_scale": options.get("also") == "embeddings",
        "*norm.weight": transform.startswith(("smoothquant", "awq", "spinquant")),
        # A sparse or quantized weight may be saved under other names.
        "*": "sparsity" in options or transform == "quip",
        "*.weight": "gptq" in options and not options.get("save_compressed", True),
    }
    return [pattern for pattern, is_due in wanted.items() if is_due]


def keeps_outputs(model: Any, options: dict[str, Any]) -> bool:
    """Whether the recipe transforms the model, which then computes as before while its quantization is off.

    A transform that does not list the architecture falls back on Llama's layers, and promises nothing.
    """
    if "transform" not in options or options.keys() & {"gptq", "sparsity", "layerwise_compression"}:
        return False
    paths = _REGISTRIES.get(options["transform"].removesuffix("-online"), ())
    registries = (each for name, each in modifiers_in(*paths).items() if name.endswith("_REGISTRY"))
    return not paths or any(type(model).__name__ in each for each in registries)


def is_plain(options: dict[str, Any]) -> bool:
    """Whether the checkpoint is of a plain model: it is not quantized, and rotates nothing as it runs."""
    quantizes = scheme_of(options) or "cache" in options
    return not quantizes and options.get("transform") not in ("quip", "spinquant-online")


def as_meant(source: Any, options: dict[str, Any]) -> Any:
    """SpinQuant is documented to centre the embeddings first, which changes the outputs a little."""
    if options.get("transform", "").startswith("spinquant"):
        weight = source.get_input_embeddings().weight
        source.get_input_embeddings().weight = torch.nn.Parameter(weight - weight.mean(-1, keepdim=True))
    return source
