"""The end of a script: statements that exit with "BUG: ..." if one clause is broken.

Each looks for itself. From the report it takes only which tensor to look at and what the clause
expects of it, never what offcheck observed.
"""

import json
import re
from collections.abc import Callable

from offcheck.scripts import syntax
from offcheck.scripts.brief import Breach, Brief, Step, Unscriptable, tensors
from offcheck.scripts.libraries.base import Library
from offcheck.scripts.steps import MODELS, REFERENCES, Steps
from offcheck.scripts.syntax import literal, module_at, owner_and_name, tensor_at

# Wrong weights change an output by about 1. A GPU rounds differently, by far less than this.
_TOLERANCE = {"f16": 0.03, "bf16": 0.1}
_FULL_TOLERANCE = 0.01
_TYPES = {
    **{name: name for name in ("tuple", "list", "dict")},
    "tensor": "torch.Tensor",
    "namedtuple": "Packed",
    "defaultdict": "collections.defaultdict",
}


def bug_if(condition: str, message: str) -> list[str]:
    """`message` may have fields in braces, as an f-string does."""
    return [f"if {condition}:", f"    sys.exit({'f' * ('{' in message)}{literal('BUG: ' + message)})"]


def module_path(shown: str) -> str:
    return "" if shown == "the root" else shown


def _located(subject: str) -> tuple[int, str]:
    """The model and the path in a subject such as "a.weight of model 1"."""
    path, _, model = subject.removeprefix("the loaded copy of ").partition(" of model ")
    return int(model or 0), path


class Check:
    def __init__(self, brief: Brief, breach: Breach, library: Library, steps: Steps) -> None:
        self._brief, self._breach, self._library, self._steps = brief, breach, library, steps
        self._last: Step = brief.steps[-1]
        self._model, self._reference = MODELS[self._last.model], REFERENCES[self._last.model]

    def write(self) -> list[str]:
        clause = self._breach.clause
        for names, method in _CHECKS.items():
            if any(clause == name or clause.startswith(f"{name}.") for name in names.split()):
                return method(self)
        raise Unscriptable(f"there is no check for {clause}")

    def output(self) -> list[str]:
        pair = "unpack(output), unpack(expected)"
        lines = [f"output, expected = {pair}"] if self._steps.classes.use_containers else []
        if self._breach.clause == "same-output.dtype":
            differs = "(output.dtype, output.shape) != (expected.dtype, expected.shape)"
            return lines + bug_if(differs, "the output is {output.dtype}, {output.shape}")
        tolerance = _TOLERANCE.get(self._last.action["input"]["dtype"], _FULL_TOLERANCE)
        close = f"torch.allclose(output.cpu(), expected, rtol={tolerance}, atol={tolerance})"
        return lines + bug_if(f"output.is_meta or not {close}", "the output is not that of the plain model")

    def _noted(self, attribute: str) -> str:
        path = module_path(self._breach.subject.removeprefix("the input of "))
        return f"{module_at(self._model, path)}.{attribute}"

    def containers(self) -> list[str]:
        if self._breach.subject == "the output":
            return bug_if("type(output) is not type(expected)", "the output is a {type(output)}")
        return self._expect(self._noted("input_type"), _TYPES[self._breach.expected.removeprefix("a ")])

    def execution(self) -> list[str]:
        return self._expect(f"str({self._noted('input_device')})", literal(self._breach.expected))

    def answer(self) -> list[str]:
        expected = self._breach.expected
        if expected in ("true", "false"):
            return bug_if(f"answer is not {expected.title()}", "the answer is {answer}")
        return bug_if(f"torch.device(answer) != {syntax.device(expected)}", "the answer is {answer}")

    def _expect(self, found: str, expected: str) -> list[str]:
        message = f"{self._breach.subject}: expected {self._breach.expected}, found {{found}}"
        return [f"found = {found}", *bug_if(f"found != {expected}", message)]

    def state(self) -> list[str]:
        """Several clauses are about tensors in several ways, which the expectation tells apart."""
        subject, expected = self._breach.subject, self._breach.expected
        number, path = _located(subject)
        model, library = MODELS[number], self._library
        slot = library.slot(model, path)
        if expected == "no hook or wrapper":
            found = f"found = additions({module_at(self._model, module_path(subject))})"
            return [found, *bug_if("found", f"{subject} has {{found}}")]
        if expected == "a meta placeholder":
            return bug_if(f"not {slot}.is_meta", f"{subject} is offloaded, but not meta")
        if expected.startswith("loaded on "):
            return self._expect(f"str({slot}.device)", literal(expected.split()[-1]))
        if expected.startswith(("resident on ", "offloaded to ")):
            return self._expect(library.place(model, path), literal(expected.split()[-1]))
        if expected.startswith("requires_grad="):
            return self._expect(f"{slot}.requires_grad", expected.partition("=")[2].title())
        if expected.startswith("the storage of "):
            first = expected.removeprefix("the storage of ")
            differ = f"{slot}.data_ptr() != {library.slot(model, first)}.data_ptr()"
            return bug_if(differ, f"{subject} is no longer tied to {first}")
        if expected == "a storage of its own":
            number, other = _located(self._breach.observed.removeprefix("that of "))
            shared = f"{slot}.data_ptr() == {library.slot(MODELS[number], other)}.data_ptr()"
            return bug_if(shared, f"{subject} shares its storage with {other}")
        if self._breach.clause == "same-state.names":
            return self._expect(f"role_of({owner_and_name(model, path)})", literal(expected))
        if self._breach.clause == "same-state.metadata":
            kind, _, shape = expected.partition("[")
            wanted = f"({syntax.dtype(kind)}, {tuple(json.loads('[' + shape))})"
            return self._expect(f"{slot}.dtype, {slot}.shape", wanted)
        value = (
            tensor_at(model, path) if subject.startswith("the loaded copy") else library.value(model, path)
        )
        return bug_if(
            f"not same({value}, {tensor_at(REFERENCES[number], path)})", f"{subject} has the wrong value"
        )

    def read_state(self) -> list[str]:
        name = literal(self._breach.subject)
        if self._breach.expected == "no such key":
            return bug_if(f"{name} in state", f"the state has {self._breach.subject}")
        wrong = f"not same(state.get({name}), {tensor_at(self._reference, self._breach.subject)})"
        return bug_if(wrong, f"the state lacks the value of {self._breach.subject}")

    def saved(self) -> list[str]:
        name, expected = self._breach.subject.removeprefix("the saved "), self._breach.expected
        files = f"files_in({self._steps.folders[self._last.action['folder']]})"
        lines = [
            f'files = [file for file in {files} if file.endswith(".safetensors")]',
            "saved = {name: t for file in files for name, t in load_file(file).items()}",
        ]
        slots = tensors(self._last.tree)
        if expected == "not in the checkpoint":
            return lines + bug_if(f"{literal(name)} in saved", f"the checkpoint has {name}")
        if name not in slots:
            raise Unscriptable("the checkpoint does not open")
        aliases = [other for other, slot in slots.items() if slot["tensor"] == slots[name]["tensor"]]
        lines.append(f"found = [saved[name] for name in {literal(aliases)} if name in saved]")
        if self._breach.clause == "round-trip.ties-once":
            return lines + bug_if("len(found) > 1", f"{name} is saved {{len(found)}} times")
        wrong = f"not found or not all(same(t, {tensor_at(self._reference, name)}) for t in found)"
        return lines + bug_if(wrong, f"the checkpoint lacks the value of {name}; it has {{list(saved)}}")

    def untouched(self) -> list[str]:
        return bug_if("contents(os.path.dirname(checkpoint)) != original", "the checkpoint was modified")

    def collapse(self) -> list[str]:
        wanted = literal(json.loads(self._breach.expected)[""])
        return bug_if(
            f'list(device_map) != [""] or target_of(device_map, "") != {wanted}', "the map is {device_map}"
        )

    def device_map(self) -> list[str]:
        clause, subject, expected = self._breach.clause, self._breach.subject, self._breach.expected
        name = literal(subject.removeprefix("the target of ").removeprefix("the key "))
        target, reference = f"target_of(device_map, {name})", self._reference
        if clause == "map-valid.budgets":
            names = f"[*{reference}.named_parameters(remove_duplicate=False), *{reference}.named_buffers()]"
            there = f"{{t for name, t in {names} if target_of(device_map, name) == {literal(subject)}}}"
            message = f"{{device_map}} puts {{used}} bytes on {subject}, which may have {expected}"
            size = "t.nbytes"
            if cast := self._brief.steps[-1].action["dtype"]:
                size = (
                    f"min(t.nbytes, t.to({syntax.dtype(cast)}).nbytes) if t.is_floating_point() else t.nbytes"
                )
            return [f"used = sum({size} for t in {there})", *bug_if(f"used > {_bound(expected)}", message)]
        if ", with " in expected:
            first = expected.partition(", with ")[2]
            return bug_if(
                f"{target} != target_of(device_map, {literal(first)})",
                f"{{device_map}} parts {first} and {name}",
            )
        if clause == "map-valid.matches":
            return bug_if(
                f"{target} != {literal(expected)}", f"{name} is on {expected}, but the map is {{device_map}}"
            )
        if subject.startswith("the key "):
            valid = (
                f"has({reference}, {name})"
                if "module" in expected
                else f"{target} != {literal(self._breach.observed)}"
            )
            return bug_if(
                f"{name} in device_map and not {valid}", f"{{device_map}} has the invalid entry {name}"
            )
        return bug_if(f"{target} is None", f"{{device_map}} leaves out {name}")

    def memory(self) -> list[str]:
        subject, bound = self._breach.subject, _bound(self._breach.expected)
        message = f"{subject}: {{used}} bytes, where {bound} would do"
        if subject == "the offload folders":
            folders = [name for name in self._steps.folders.values() if name.startswith("offload_dir")]
            files = " + ".join(f"files_in({folder})" for folder in folders)
            return [f"used = sum(map(os.path.getsize, {files}))", *bug_if(f"used > {bound}", message)]
        peak = ', "peak"' if subject.startswith("the peak") else ""
        dropped = ["model = other = None"] if self._brief.at_end else []
        return [
            *(f"{scope}.close()" for scope in reversed(self._steps.scopes) if dropped),
            *dropped,
            f"used = allocated({literal(measured_device(self._breach))}{peak}) - baseline",
            *bug_if(f"used > {bound}", message),
        ]


def measured_device(breach: Breach) -> str | None:
    """The accelerator whose memory a clause is about."""
    found = re.search(r"cuda:\d+", breach.subject) if breach.clause.startswith("bounded-memory") else None
    return found[0] if found else None


def _bound(expected: str) -> int:
    return int(re.findall(r"\d+", expected)[0])


_CHECKS: dict[str, Callable[[Check], list[str]]] = {
    "same-output.values same-output.dtype clean-removal.hooks": Check.output,
    "same-output.containers": Check.containers,
    "placement.execution": Check.execution,
    "placement.answers": Check.answer,
    "stays-meta same-state ties-hold placement.parameters placement.buffers placement.scope": Check.state,
    "clean-removal round-trip.loaded single-device-collapse.no-hooks": Check.state,
    "round-trip.state": Check.read_state,
    "round-trip.saved round-trip.ties-once": Check.saved,
    "round-trip.untouched": Check.untouched,
    "single-device-collapse": Check.collapse,
    "map-valid": Check.device_map,
    "bounded-memory.tie-once bounded-memory.loaded-tie-once bounded-memory.peak": Check.memory,
    "bounded-memory.leak bounded-memory.disk bounded-memory.disk-freed": Check.memory,
}
