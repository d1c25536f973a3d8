"""From the statements of a real model's script to its text, and that of its control."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from offcheck.scripts.brief import Breach
from offcheck.scripts.definitions import Definitions
from offcheck.scripts.real import tidy
from offcheck.scripts.real.building import Builder, Noise
from offcheck.scripts.syntax import used_names
from offcheck.scripts.wrapping import wrapped
from offcheck.scripts.write import CRASH, OTHER_ERRORS
from offcheck.wire import Json
from offcheck.worker import folders

_EVEN = "os.environ['MKL_CBWR'] = 'AUTO'  # or a weight that is mapped from a file is summed in another order"


class Care(str):
    """A statement that sets things up as the worker does, and that few bugs need."""


class Parts(NamedTuple):
    start: list[str]
    reference: list[str]
    """The steps of the model that is not offloaded."""
    model: list[str]
    check: list[str]


@dataclass(frozen=True)
class Form:
    """What a draft leaves out."""

    without: tuple[type, ...] = (Noise, Care)
    shorter: Mapping[str, str] = field(default_factory=dict)
    """By the name of a variable, the statement that gives it its value in place of the usual one."""
    saves: bool = True
    """Whether plain models come from a checkpoint if the worker's did. Otherwise they are copies."""


class Draft(NamedTuple):
    text: str
    control: str
    """The same without offloading. Unless that exits with 0, the script shows something else than the bug."""

    @property
    def lines(self) -> int:
        return self.text.count("\n")


@dataclass(frozen=True)
class Drafter:
    breach: Breach
    compares: bool
    """Whether the check would serve for two models that are not offloaded."""
    placing: Json
    builder: Builder
    definitions: Definitions
    parts: Parts

    def draft(self, form: Form) -> Draft:
        def written(part: list[str]) -> list[str]:
            kept = (each for each in part if not isinstance(each, form.without))
            return [self._plainly(each) if form.without else tidy.with_copied_inputs(each) for each in kept]

        start, reference, model, check = map(written, self.parts)
        start = [form.shorter.get(each.partition(" = ")[0], each) for each in start]
        # A first use of the GPU takes memory that is not the library's.
        needed = used_names(*check) & {"reference", "expected", "allowed"} or self.breach.is_about_memory
        again = [tidy.renamed(each, {"reference": "model", "expected": "got"}) for each in reference]
        control = [*start, *reference, *([*again, *check] if self.compares else [])]
        main = [*start, *(reference if needed else []), *model, *check]
        if not form.saves and (unsaved := tidy.unsaved(main)):
            main, control = unsaved, tidy.unsaved(control) or control
        if form.without:
            main, control = tidy.named_once(tidy.saved_once(main)), tidy.saved_once(control)
        control_text = self._assemble(control)
        return Draft(self._assemble(main), control_text)

    def _plainly(self, statement: str) -> str:
        """Without what only reads, or asks for that which would happen anyway."""
        if re.fullmatch(r"model\.hf_device_map = .*|[\w.]+\.(get_\w+|to_dict)\(\)", statement):
            return ""
        if ".from_pretrained(checkpoint" not in statement:
            return statement
        if self.builder.specimen.dtype == torch.float32 and not self.builder.specimen.recipe.weights:
            statement = re.sub(r", (torch_)?dtype=torch\.float32(?=[,)])", "", statement)
        if "disk" not in self.placing.get("device_map", {"": "disk"}).values():
            statement = re.sub(r", offload_folder=folder(?=[,)])", "", statement)
        return statement

    def _assemble(self, statements: list[str]) -> str:
        if not used_names(*(it for it in statements if "_offcheck_chosen" not in it)) & {"adapter"}:
            statements = [it for it in statements if "_offcheck_chosen" not in it]
        main = "\n".join(tidy.tidied(statements))
        first = [OTHER_ERRORS, *[CRASH] * (self.breach.clause == "accepts-valid.no-crash")]
        # A weight that is loaded onto a GPU is a copy.
        is_on_cpu = self.placing["device"] == "cpu"
        first += [_EVEN] * (self.breach.clause == "same-output.values" and self.compares and is_on_cpu)
        first += [f"sys.path.insert(0, {it!r})" for it in dict.fromkeys(self.builder.search_path.values())]
        standard, others, copies = self.definitions.needed_by("\n".join([*first, main]))
        copies = [re.sub(r":\n\n(?= )", ":\n", each) for each in copies]
        found = {
            f"sys.path.append({os.path.join(folders.USERS, it).removesuffix('/.')!r})"
            for it in self.builder.search_path.values()
        }
        others = [line for line in others if line not in found]
        head = "\n".join([*standard, "", *first, *others])
        return wrapped(("\n\n\n" if copies else "\n\n").join([head, *copies, main])) + "\n"
