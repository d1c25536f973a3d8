"""Choosing the check with which a real model's script ends."""

from importlib import import_module
from typing import Any

from torch import nn

from offcheck.contract import Checkpoint
from offcheck.models import steps
from offcheck.models.inside import scales_of
from offcheck.models.saved import flaws_of
from offcheck.scripts.brief import Breach, Unscriptable
from offcheck.scripts.real import checks, saved
from offcheck.scripts.real.building import Builder, to
from offcheck.scripts.real.oneshot import Oneshot
from offcheck.scripts.real.recorder import Recorded, Recorder
from offcheck.scripts.real.store import stored_value
from offcheck.wire import Json

OF_RESULTS = ("same-output", "round-trip.saved", "round-trip.state", "no-race")
"""The clauses that are about what a step returns."""


class Judge:
    """Looks at the script's variables once both models have taken their steps."""

    def __init__(
        self,
        breach: Breach,
        recorder: Recorder,
        builder: Builder,
        placing: Json,
        inputs: Any,
        oneshot: Oneshot | None,
    ) -> None:
        """After a `oneshot`, the script has a checkpoint's folder in place of the `Checkpoint`."""
        self._breach, self._recorder, self._builder = breach, recorder, builder
        self._placing, self._inputs, self._oneshot = placing, inputs, oneshot
        self._variables = recorder.namespace
        self.compares = False
        """Whether the check would serve for two models that are not offloaded."""
        self.unreadable: Recorded | None = None
        """The call that raises as it reads a store. It then stands for the check."""

    def check(self) -> list[str]:
        """The statements after the last step, for a finding in which that does not raise."""
        breach, variables = self._breach, self._variables
        clause, path, device = breach.clause, breach.subject.get("path"), breach.subject.get("device")
        if clause in ("accepts-valid.no-crash", "round-trip.untouched"):
            return []
        if isinstance(variables.get("got"), Checkpoint):
            return self._of_checkpoint(clause, path)
        if clause == "bounded-memory.leak":
            kept = f"torch.cuda.memory_allocated({device!r}) - before - allowed"
            return [
                "gc.collect()",
                f"got = {kept}",
                *checks.bug_if("got > 0", "bytes left on the GPU:", "got"),
            ]
        if clause == "bounded-memory.peak":
            most = breach.expected["at-most"]
            message = f"it should take at most {most} more bytes of the GPU, and takes"
            return [
                f"got = allocated({device!r}, 'peak') - before",
                *checks.bug_if(f"got > {most}", message, "got"),
            ]
        if clause.startswith((*OF_RESULTS, "placement.execution")) and "got" in variables:
            expected, got = variables["expected"], variables["got"]
            first = next((path for path, _ in steps.tensors_in(expected)), None)
            if clause == "placement.execution":
                return checks.bug_if(
                    "not any(torch.is_tensor(x) and x.is_cuda for x in tree_leaves(got))",
                    "the model now computes on the CPU",
                )
            self.compares = True
            return checks.results(expected, got, first if breach.is_a_race else path)
        if breach.subject["kind"] != "tensor":
            raise Unscriptable(f"there is no check for {clause}")
        name, reference, model = str(path), variables["reference"], variables["model"]
        if name.endswith(checks.SCALES) and isinstance(self._variables["model"], nn.Module):
            return checks.scales(
                self._builder.name(scales_of), name.removesuffix(checks.SCALES), reference, model
            )
        if clause == "same-state.values" and (lines := self._of_store(name)) is not None:
            return lines
        self.compares = (
            clause.startswith(("same-state", "clean-removal", "ties-hold")) and "slot" not in breach.expected
        )
        return checks.state(breach, reference, model)

    def _of_checkpoint(self, clause: str, path: str | None) -> list[str]:
        name, variables, dtype = self._builder.name, self._variables, self._placing["dtype"]
        got, attribute = variables["got"], "" if self._oneshot else ".folder"
        folder = variables["checkpoint"] if self._builder.specimen.checkpoint else None
        if clause in ("round-trip.saved", "round-trip.ties-once"):
            self.compares = True
            return saved.compared(name, {"expected": variables["expected"], "got": got}, attribute, path)
        if clause == "same-state.values":
            return saved.unwritten(name, got, attribute, folder)
        if self._oneshot:
            found = flaws_of(got, self._builder.cls, dtype, folder, self._inputs).get("drift")
            if not found:
                raise Unscriptable("the outputs cannot be compared")
            loads = (
                f"{name(self._builder.cls)}.from_pretrained({{}}, dtype={dtype}){to(self._placing['device'])}"
            )
            return self._oneshot.drift(got, found, loads.format)
        original = "checkpoint" if folder else None
        given = f"got, {name(self._builder.cls)}, {dtype}, {original}, inputs"
        return [f"got = {name(flaws_of)}({given})", *checks.flaws(clause)]

    def _of_store(self, name: str) -> list[str] | None:
        """None if the tensor is resident."""
        recorder, (wanted, lookup) = self._recorder, checks.slot(self._variables["reference"], name)
        if not isinstance(self._variables["model"], nn.Module):
            recorder.run(f"model = {self._builder.name(steps.root_of)}(model)")
        model = self._variables["model"]
        read = recorder.call(stored_value, self._variables["adapter"], model, name)
        if read.error:
            self.unreadable = read
            return []
        if read.result is not None:
            recorder.assign("got", read)
            return checks.tensors(name, wanted, read.result, f"reference{lookup}", "got")
        recorder.lines.remove(read)
        found, lookup = checks.slot(model, name)
        if not found.is_meta:
            return None
        message = f"{name} has no value, in the model or in its store"
        is_hooked = any(hasattr(each, "_hf_hook") for each in model.modules())
        # accelerate's own way to read a store skips the root's tensors.
        if recorder.traces and is_hooked and "." in name and name in model.state_dict():
            gather = import_module("accelerate.utils.modeling").get_state_dict_offloaded_model
            if (read := recorder.call(gather, model)).error:
                self.unreadable = read
                return []
            recorder.lines.remove(read)
            return checks.bug_if(f"{name!r} not in {self._builder.name(gather)}(model)", message)
        # Where a mended library would keep it, only the adapter can say.
        stored = f"{self._builder.name(stored_value)}(adapter, model, {name!r})"
        return checks.bug_if(f"model{lookup}.is_meta and {stored} is None", message)
