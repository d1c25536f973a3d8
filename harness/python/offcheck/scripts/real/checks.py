"""The lines with which a real model's script ends. They look only at what the finding is about."""

import builtins
import re
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn

from offcheck.models.inside import ARBITRARY, SET_BY_LIBRARIES, scales_of
from offcheck.scripts.brief import Breach
from offcheck.scripts.syntax import indent, is_attribute

SCALES = ".scales"
"""How the engine ends the path of a weight to name its scales."""
_SHORTEST_MESSAGE, _LONGEST_MESSAGE = 10, 55
_ABSENT = object()


def bug_if(condition: str, message: str, shown: str = "") -> list[str]:
    """`shown` is an expression whose value follows the message."""
    if not shown:
        return [f"if {condition}:\n    sys.exit({f'BUG: {message}'!r})"]
    if re.search(r"""[{}'"\\]""", message + shown) or not message.isprintable():
        return [f"if {condition}:\n    sys.exit({f'BUG: {message} '!r} + str({shown}))"]
    return [f"if {condition}:\n    sys.exit(f'BUG: {message} {{{shown}}}')"]


def raising(statement: str, kind: str, message: str, seen: Exception | None) -> list[str]:
    """Only an error of this type, with the start of this message, is the bug."""
    message = message.strip()
    if seen is not None:
        message = "".join(
            one
            for one, _ in takewhile(
                lambda pair: pair[0] == pair[1], zip(message, str(seen).strip(), strict=False)
            )
        )
    # What follows the first phrase names devices, files and addresses, or is advice.
    phrase = re.split(r"[,;!.]\s|\n|<folder>|\b0x", message)[0]
    if len(phrase) > _LONGEST_MESSAGE:
        phrase = phrase[:_LONGEST_MESSAGE].rsplit(" ", 1)[0]
    is_built_in = hasattr(builtins, kind)
    tests = [f"type(error).__name__ == {kind!r}"] * (not is_built_in)
    # A few letters, such as a missing key, are in many other messages.
    is_short = len(message) < _SHORTEST_MESSAGE and message == str(seen)
    if phrase := phrase.strip():
        tests.append(f"str(error) == {phrase!r}" if is_short else f"{phrase!r} in str(error)")
    caught = f"except {kind if is_built_in else 'Exception'}{' as error' * bool(tests)}:"
    status = f"1 if {' and '.join(tests)} else 2" if tests else "1"
    report = ["traceback.print_exc()", f"sys.exit({status})"]
    return ["\n".join(["try:", *indent(statement.splitlines()), caught, *indent(report)])]


def _child(value: Any, path: str) -> tuple[Any, str, str] | None:
    """The key that a path starts with, how Python writes that lookup, and the rest of the path."""
    if isinstance(value, (list, tuple)):
        first, _, rest = path.partition(".")
        return (int(first), f"[{first}]", rest) if first.isdigit() and int(first) < len(value) else None
    keys = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    for key in sorted(keys, key=lambda key: -len(str(key))):
        if path == str(key) or path.startswith(f"{key}."):
            dotted = is_attribute(str(key)) and getattr(value, str(key), _ABSENT) is keys[key]
            return key, f".{key}" if dotted else f"[{key!r}]", path[len(str(key)) + 1 :]
    return None


def _at(value: Any, key: Any) -> Any:
    return value[key] if isinstance(value, (Mapping, list, tuple)) else getattr(value, key)


def results(expected: Any, got: Any, path: str | None) -> list[str]:
    """Compares `got` with `expected` at a path of `tensors_in`. Without one, it compares their classes."""
    lookup, name = "", path or "the output"
    while path:
        wanted, found = _child(expected, path), _child(got, path)
        if not wanted or not found:
            key = (wanted or found or [path])[0]
            if isinstance(expected, Mapping) and isinstance(got, Mapping):
                condition = f"{key!r} {'not in' if wanted else 'in'} got{lookup}"
                return bug_if(condition, f"{name} {'is missing' if wanted else 'should not be there'}")
            if type(expected) is type(got) and isinstance(got, (list, tuple)):
                return bug_if(f"len(got{lookup}) != len(expected{lookup})", f"{name} is in only one output")
            path = None
        else:
            key, written, path = wanted
            expected, got, lookup = _at(expected, key), _at(got, key), lookup + written
    if path is None or isinstance(expected, Tensor) != isinstance(got, Tensor):
        condition = f"type(got{lookup}) is not type(expected{lookup})"
        return bug_if(condition, f"{name} is a", f"type(got{lookup})")
    if hasattr(expected, "__array_interface__"):
        return bug_if(f"got{lookup}.tobytes() != expected{lookup}.tobytes()", f"{name} is wrong")
    if not isinstance(expected, Tensor):
        return bug_if(f"got{lookup} != expected{lookup}", f"{name} is", f"got{lookup}")
    return tensors(name, expected, got, f"expected{lookup}", f"got{lookup}")


def tensors(name: str, wanted: Tensor, found: Tensor, expected: str, got: str) -> list[str]:
    """`wanted` and `found` are what the expressions `expected` and `got` gave while they were recorded."""
    if (wanted.dtype, wanted.shape) != (found.dtype, found.shape):
        return metadata(name, wanted, found, expected, got)
    if found.is_meta:
        return bug_if(f"{got}.is_meta", f"{name} has no value")
    if hasattr(wanted, "__tensor_flatten__") and type(found) is type(wanted):
        inner = [(key, getattr(wanted, key), getattr(found, key)) for key in wanted.__tensor_flatten__()[0]]
        key, wanted, found = next((it for it in inner if it[2].is_meta or not _equal(*it[1:])), inner[0])
        return tensors(f"{name}.{key}", wanted, found, f"{expected}.{key}", f"{got}.{key}")
    host = "" if wanted.is_cpu and found.is_cpu else ".cpu()"
    host += ".float()" * (wanted.dtype == torch.bool or (wanted.is_floating_point() and wanted.itemsize == 1))
    lines = _named(expected + host, got + host)
    same = "torch.equal(got, expected)"
    if wanted.cpu().isnan().any():
        same = "torch.allclose(got, expected, rtol=0, atol=0, equal_nan=True)"
    return [*lines, *bug_if(f"not {same}", f"offloading changes {name} by", "(got - expected).abs().max()")]


def _equal(wanted: Tensor, found: Tensor) -> bool:
    return torch.equal(wanted.cpu().double(), found.cpu().double())


def metadata(name: str, wanted: Tensor, found: Tensor, expected: str, got: str) -> list[str]:
    what = "dtype" if wanted.dtype != found.dtype else "shape"
    return [*_named(f"{expected}.{what}", f"{got}.{what}"), *bug_if("got != expected", f"{name} is", "got")]


def _named(expected: str, got: str) -> list[str]:
    return [f"{name} = {value}" for name, value in (("expected", expected), ("got", got)) if name != value]


def slot(model: Any, path: str) -> tuple[Any, str]:
    """What a model has under a name, or None, and how Python writes that after the model's variable."""
    lookup = ""
    for name in path.split("."):
        if name.isdigit() and isinstance(model, (nn.Sequential, nn.ModuleList, nn.ParameterList)):
            is_place = isinstance(model, nn.ParameterList) or [*model._modules][int(name) :][:1] == [name]
            lookup += f"[{name}]" if is_place else f".__getattr__({name!r})"
        else:
            lookup += f".{name}" if is_attribute(name) else f".__getattr__({name!r})"
        model = getattr(model, name, None)
    return model, lookup


def state(breach: Breach, reference: Any, model: Any) -> list[str]:
    """For a finding about one of the model's own tensors, where no store has to be read."""
    name, expected, observed = breach.subject["path"], breach.expected, breach.observed
    (wanted, in_reference), (found, in_model) = slot(reference, name), slot(model, name)
    mine, theirs = f"model{in_model}", f"reference{in_reference}"
    if wanted is None or found is None:
        names = (
            "[*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]"
        )
        if not isinstance(model, nn.Module):
            part, _, name = name.partition(".")
            names = names.replace("model.", f"model.{part}.")
        condition = f"{name!r} {'not in' if found is None else 'in'} dict({names})"
        return bug_if(condition, f"{name} {'is missing' if found is None else 'should not be there'}")
    if isinstance(expected, dict) and "storage" in expected:
        other = expected["storage"]["path"]
        first, second = (
            f"model{it}.untyped_storage().data_ptr()" for it in (in_model, slot(model, other)[1])
        )
        return bug_if(f"({first} != {second})", f"{name} is no longer tied to {other}")
    if isinstance(expected, dict) and "class" in expected:
        for attribute in (*SET_BY_LIBRARIES, ARBITRARY):
            if (has := hasattr(found, attribute)) != hasattr(wanted, attribute):
                condition = f"{'not ' * (not has)}hasattr({mine}, {attribute!r})"
                return bug_if(condition, f"{name} has {'gained' if has else 'lost'} {attribute}")
        return bug_if(f"type({mine}) is not type({theirs})", f"{name} is a", f"type({mine})")
    if isinstance(observed, dict) and observed.keys() & {"slot", "rest"}:
        # A wrapper may say that it has moved, and leave the tensors inside it behind.
        inner = found.__tensor_flatten__()[0] if hasattr(found, "__tensor_flatten__") else ()
        left = (key for key in inner if str(getattr(found, key).device) == observed.get("slot"))
        if key := next(left, None):
            found, mine = getattr(found, key), f"{mine}.{key}"
        where = str(found.device)
        return bug_if(f"str({mine}.device) == {where!r}", f"{name} should not be on {where}")
    if breach.is_about_slots:
        return metadata(name, wanted, found, theirs, mine)
    return tensors(name, wanted, found, theirs, mine)


def flaws(clause: str) -> list[str]:
    """`got` is what a checkpoint shows by itself."""
    if clause == "same-output.values":
        condition = "got.get('drift') and got['drift']['by'] > got['drift']['margin']"
        return bug_if(condition, "the outputs have moved by more than rounding explains:", "got['drift']")
    condition = "got.get('missing') or got.get('unexpected') or got.get('untied')"
    return bug_if(condition, "the checkpoint does not load whole:", "got")


def scales(function: str, name: str, reference: nn.Module, model: nn.Module) -> list[str]:
    """`function` is the script's name for `scales_of`."""
    wanted, found = scales_of(reference, name), scales_of(model, name)
    lines = [f"expected, got = {function}(reference, {name!r}), {function}(model, {name!r})"]
    pairs = enumerate(zip(wanted, found, strict=False))
    wrong = (index for index, (one, other) in pairs if other.is_meta or not _equal(one, other))
    return [*lines, *results(wanted, found, str(next(wrong, min(len(wanted), len(found)))))]
