"""Between a configuration and the keyword arguments that make it."""

import copy
import dataclasses
import inspect
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import transformers

from offcheck.wire import Json

# These describe a checkpoint, and not its architecture. A recipe has the dtype apart.
IGNORED = {
    *("transformers_version", "architectures", "_name_or_path", "dtype", "torch_dtype", "auto_map"),
    *("quantization_config", "task_specific_params", "id2label", "label2id", "output_attentions"),
    *("suppress_tokens", "begin_suppress_tokens", "forced_decoder_ids"),
}


def _declared(cls: Any) -> Json:
    """The arguments of a class of configuration, with their defaults."""
    found = {name: each.default for name, each in inspect.signature(cls.__init__).parameters.items()}
    if dataclasses.is_dataclass(cls):
        found |= {each.name: each.default for each in dataclasses.fields(cls)}
    return {name: _listed(value) for name, value in found.items()}


def _listed(value: Any) -> Any:
    return [_listed(each) for each in value] if isinstance(value, tuple | list) else value


def _derived(cls: Any) -> set[str]:
    """What the class works out from its arguments, and so must work out again from smaller ones."""
    try:
        stored = {cls.attribute_map.get(name, name) for name in _declared(cls)}
        given = {*stored, "model_type", "per_layer_config"}
        return set(cls().to_dict()) - given
    except Exception:
        return set()


def _part(config: Any, name: str) -> Any:
    part = vars(config).get(name)
    return part if isinstance(part, transformers.PretrainedConfig) else None


def fields_of(config: Any) -> Json:
    """The arguments that make it again, as JSON. Each part has its `model_type`."""
    derived = _derived(type(config)) - {"out_indices", "tie_word_embeddings"}
    fields: Json = {}
    for name, value in config.to_dict().items():
        if part := _part(config, name):
            fields[name] = fields_of(part)
        elif name not in IGNORED | derived:
            fields[name] = json.loads(json.dumps(value, default=str))
    if config.id2label and len(config.id2label) > 2:
        fields["num_labels"] = len(config.id2label)
    return fields


def parts(fields: Json) -> Iterator[Json]:
    """These fields, and those of every configuration inside them."""
    yield fields
    for value in list(fields.values()):
        if isinstance(value, dict) and "model_type" in value:
            yield from parts(value)


def merged(fields: Json, changes: Json) -> Json:
    """The fields with the changes, which may reach into parts."""
    return fields | {
        name: merged(fields[name], value)
        if isinstance(value, dict) and isinstance(fields.get(name), dict) and not name.endswith("_dict")
        else copy.deepcopy(value)
        for name, value in changes.items()
    }


def make(cls: Any, fields: Json) -> Any:
    return cls(**copy.deepcopy(fields))


def shorten(cls: Any, fields: Json) -> Json:
    """The fields without those that make no difference to the configuration."""
    config = make(cls, fields)
    wanted = _listed_dict(config)

    def same(candidate: Json) -> bool:
        with suppress(Exception):
            return bool(_listed_dict(make(cls, candidate)) == wanted)
        return False

    doubtful: list[tuple[Json, str]] = []

    def prune(given: Json, made: Any, typed: bool) -> Json:
        declared, short = _declared(type(made)), {}
        for name, value in given.items():
            if (part := _part(made, name)) and isinstance(value, dict):
                short[name] = prune(value, part, made.sub_configs.get(name) is not type(part))
            elif typed if name == "model_type" else name not in declared or declared[name] != value:
                short[name] = value
                if name != "model_type" and declared.get(name) in (None, dataclasses.MISSING):
                    doubtful.append((short, name))
        return short

    short = prune(fields, config, typed=False)
    if not same(short):
        short = copy.deepcopy(fields)
        doubtful = [(part, name) for part in parts(short) for name in part]
    for part, name in doubtful:
        value = part.pop(name)
        if not same(short):
            part[name] = value
    return short


def _listed_dict(config: Any) -> Any:
    return json.loads(json.dumps(config.to_dict(), default=str))
