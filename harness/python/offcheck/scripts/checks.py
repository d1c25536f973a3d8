"""The end of a script: statements that exit with "BUG: ..." if one clause is broken.

Each looks for itself. From the evidence it takes which tensor to look at and what the clause expects
of it. What offcheck observed may tell it where to look, but never what it finds there.
"""

from offcheck.scripts import syntax
from offcheck.scripts.brief import Breach, Brief, Unscriptable, tensors
from offcheck.scripts.steps import MODELS, REFERENCES, Steps
from offcheck.scripts.syntax import module_at, owner_and_name, tensor_at

# Wrong weights change an output by about 1. A GPU rounds differently, by far less than this.
_TOLERANCE = {"f16": 0.03, "bf16": 0.1}
_FULL_TOLERANCE = 0.01
_TYPES = {"tensor": "torch.Tensor", "namedtuple": "Packed", "defaultdict": "collections.defaultdict"}


def bug_if(condition: str, message: str, shown: str = "") -> list[str]:
    """`shown` is a variable whose value ends the message."""
    text = repr(f"BUG: {message}") + (f" + repr({shown})" if shown else "")
    return [f"if {condition}:", f"    sys.exit({text})"]


def expect(what: str, found: str, expected: str) -> list[str]:
    return [
        f"found = {found}",
        *bug_if(f"found != {expected}", f"{what} should be {expected}, not ", "found"),
    ]


class Check:
    def __init__(self, brief: Brief, breach: Breach, steps: Steps, inspects: bool) -> None:
        """`inspects` is whether a slot can be read only inside the adapter's `inspecting`."""
        self._brief, self._breach, self._steps, self._inspects = brief, breach, steps, inspects
        self._last = brief.steps[-1]
        self.shortcut: tuple[str, str] | None = None
        """How the check reads an offloaded value, and the plain read that some libraries answer as well."""
        self._model, self._reference = MODELS[self._last.model], REFERENCES[self._last.model]

    def write(self) -> list[str]:
        subject = self._breach.subject
        path = subject.get("path", "")
        name, module = path or "the root", module_at(self._model, path)
        match subject["kind"], self._breach.expected:
            case "tensor" | "loaded-copy", _:
                return self._tensor(MODELS[subject["model"]], path)
            case "output", {"container": _}:
                return expect("the output's type", "type(output)", "type(expected)")
            case "output" | "user-hook", _:
                return self.output()
            case "input", {"container": kind}:
                return expect(f"the input of {name}", f"{module}.input_type", _TYPES.get(kind, kind))
            case "input", {"device": device}:
                return expect(f"the input's device in {name}", f"str({module}.input_device)", repr(device))
            case "module", {"hook": None}:
                return expect(f"the hooks of {name}", f"additions({module})", "[]")
            case "answer", {"flag": flag}:
                return expect("the answer", "answer", repr(flag))
            case "answer", {"device": device}:
                return expect("the answer", "torch.device(answer)", syntax.device(device))
            case "state-key", {"present": False}:
                return bug_if(f"{path!r} in state", f"the state has {path}")
            case "state-key", _:
                wrong = f"not same(state.get({path!r}), {tensor_at(self._reference, path)})"
                return bug_if(wrong, f"the state lacks the value of {path}")
            case "saved-key", _:
                return self._saved(path)
            case "checkpoint-file", _:
                return bug_if("contents(checkpoint.parent) != original", "the checkpoint was modified")
            case "map" | "map-key" | "map-target" | "map-load", _:
                return self._device_map(path)
            case "memory" | "offload-folders", {"at-most": bound} if self._breach.is_about_memory:
                return self._memory(bound)
        raise Unscriptable(f"there is no check for {subject}")

    def output(self) -> list[str]:
        lines = ["output, expected = unpack(output), unpack(expected)"] * self._steps.classes.use_containers
        if "type" in self._breach.expected:
            return lines + expect(
                "the output", "output.dtype, output.shape", "(expected.dtype, expected.shape)"
            )
        tolerance = _TOLERANCE.get(self._last.action["input"]["dtype"], _FULL_TOLERANCE)
        close = f"torch.allclose(output.cpu(), expected, rtol={tolerance}, atol={tolerance})"
        return lines + bug_if(f"output.is_meta or not {close}", "the output is not that of the plain model")

    def _slot(self, model: str, path: str) -> str:
        return f"slot_of(adapter, {model}, {path!r})" if self._inspects else tensor_at(model, path)

    def _tensor(self, model: str, path: str) -> list[str]:
        slot = self._slot(model, path)
        match self._breach.expected, self._breach.observed:
            case {"slot": device}, _:
                return expect(f"the device of {path}", f"str({slot}.device)", repr(device or "meta"))
            case {"rest": {"resident": place} | {"offloaded": place}}, _:
                return expect(f"the place of {path}", f"rests_on(adapter, {model}, {path!r})", repr(place))
            case {"requires-grad": flag}, _:
                return expect(f"requires_grad of {path}", f"{slot}.requires_grad", repr(flag))
            case {"role": role}, _:
                return expect(f"the role of {path}", f"role_of({owner_and_name(model, path)})", repr(role))
            case {"type": {"dtype": kind, "shape": shape}}, {"type": _} if self._breach.is_about_slots:
                return expect(path, f"{slot}.dtype, {slot}.shape", f"({syntax.dtype(kind)}, {tuple(shape)})")
            case {"storage": {"path": first}}, _:
                differ = f"{slot}.data_ptr() != {self._slot(model, first)}.data_ptr()"
                return bug_if(differ, f"{path} is no longer tied to {first}")
            case {"storage": None}, {"storage": {"model": number, "path": other}}:
                shared = f"{slot}.data_ptr() == {self._slot(MODELS[number], other)}.data_ptr()"
                return bug_if(shared, f"{path} shares its storage with {other}")
            case {"values": _} | {"type": _} | {"present": True}, _:
                value = tensor_at(model, path)
                offloaded = path in self._brief.offloaded[MODELS.index(model)]
                if (offloaded or self._brief.shows_early) and self._breach.subject["kind"] == "tensor":
                    self.shortcut = f"value_of(adapter, {model}, {path!r})", value
                    value = self.shortcut[0]
                right = tensor_at(REFERENCES[MODELS.index(model)], path)
                if self._brief.ranks and "unreadable" in self._breach.observed:
                    reading = [
                        "found = None",
                        "with suppress(KeyError, FileNotFoundError):",
                        f"    found = {value}",
                    ]
                    return reading + bug_if(f"not same(found, {right})", f"{path} is lost")
                return bug_if(f"not same({value}, {right})", f"{path} has the wrong value")
        raise Unscriptable(f"there is no check for {self._breach.expected}")

    def _saved(self, name: str) -> list[str]:
        lines = [f"saved = saved_in({self._steps.folders[self._last.action['folder']]})"]
        slots = tensors(self._last.tree)
        if self._breach.expected == {"present": False}:
            return lines + bug_if(f"{name!r} in saved", f"the checkpoint has {name}")
        aliases = [other for other, slot in slots.items() if slot["tensor"] == slots[name]["tensor"]]
        lines.append(f"found = [saved[name] for name in {aliases} if name in saved]")
        if self._breach.clause == "round-trip.ties-once":
            return lines + bug_if("len(found) > 1", f"{name} is saved more than once")
        wrong = f"not found or not all(same(t, {tensor_at(self._reference, name)}) for t in found)"
        return lines + bug_if(wrong, f"the checkpoint lacks the value of {name}. It has ", "list(saved)")

    def _device_map(self, name: str) -> list[str]:
        subject, reference, target = self._breach.subject, self._reference, f"target_of(device_map, {name!r})"
        lines, key = [], subject.get("key")
        match self._breach.expected, self._breach.observed:
            case {"map": {"": device}}, _:
                wrong = f"list(device_map) != [''] or {target} != {device!r}"
                fault = f"one key would do for {device}"
            case {"at-most": bound}, _:
                names = (
                    f"[*{reference}.named_parameters(remove_duplicate=False), *{reference}.named_buffers()]"
                )
                there = (
                    f"{{t for name, t in {names} if target_of(device_map, name) == {subject['device']!r}}}"
                )
                size, cast = "t.nbytes", self._last.action["dtype"]
                if cast:
                    size = (
                        f"min({size}, t.to({syntax.dtype(cast)}).nbytes) if t.is_floating_point() else {size}"
                    )
                lines, wrong = [f"used = sum({size} for t in {there})"], f"used > {bound}"
                fault = f"{subject['device']} gets more than its {bound} bytes"
            case {"together": {"path": first}}, _:
                wrong, fault = (
                    f"{target} != target_of(device_map, {first!r})",
                    f"{first} and {name} are parted",
                )
            case _, {"target": absent} if key is not None:
                wrong = f"{key!r} in device_map and target_of(device_map, {key!r}) == {absent!r}"
                fault = f"there is no {absent}"
            case _ if key is not None:
                wrong, fault = (
                    f"{key!r} in device_map and not has({reference}, {key!r})",
                    f"there is no {key}",
                )
            case {"target": str(device)}, _:
                wrong, fault = f"{target} != {device!r}", f"{name} is on {device}"
            case _:
                wrong, fault = f"{target} is None", f"{name} is left out"
        return lines + bug_if(wrong, f"{fault}. The map is ", "device_map")

    def _memory(self, bound: int) -> list[str]:
        subject = self._breach.subject
        if subject["kind"] == "offload-folders":
            folders = [name for name in self._steps.folders.values() if name.startswith("offload_dir")]
            lines = [
                f"used = sum(map(len, ({' | '.join(f'contents({each})' for each in folders)}).values()))"
            ]
        else:
            dropping = [
                *(f"{scope}.close()" for scope in reversed(self._steps.scopes)),
                "model = other = None",
            ]
            peak = ", 'peak'" * (subject["when"] == "peak")
            lines = [
                *dropping * self._brief.at_end,
                f"used = allocated({subject['device']!r}{peak}) - baseline",
            ]
        return lines + bug_if(f"used > {bound}", f"{bound} bytes would do, but the count is ", "used")
