"""From a finding to the text of its script."""

import builtins
import re
import tempfile
from collections.abc import Mapping

from offcheck.adapter import Adapter
from offcheck.scripts import ranks, tree
from offcheck.scripts.brief import Breach, Brief, Unscriptable, modules
from offcheck.scripts.checks import Check
from offcheck.scripts.classes import Classes
from offcheck.scripts.definitions import Definitions
from offcheck.scripts.recording.session import Session
from offcheck.scripts.steps import REFERENCES, Call, Expectation, Mirror, Steps
from offcheck.scripts.syntax import assigned_names, dtype, indent, used_names

OTHER_ERRORS = """\
sys.excepthook = lambda *error: (sys.__excepthook__(*error), sys.exit(2))  # other errors exit with 2"""
CRASH = """\
if os.fork():  # the child does the work, and this process sees how it ends
    status = os.waitstatus_to_exitcode(os.wait()[1])
    sys.exit(status if status >= 0 else f'BUG: the process died of signal {-status}')"""


class Script:
    """Raises `Unscriptable` where there can be none."""

    def __init__(self, brief: Brief, breach: Breach, adapter: Adapter, seconds: float) -> None:
        """A step that takes over `seconds` hangs."""
        self._brief, self._breach, self._adapter, self._seconds = brief, breach, adapter, seconds
        watched = breach.subject["path"] if breach.subject["kind"] == "input" else None
        classes = Classes(
            brief, None if watched is None else dict(modules(brief.steps[-1].tree))[watched]["id"]
        )
        steps, building, functions = Steps(brief, classes), tree.build(brief.tree, "model", classes), []
        if any(step.op == "build" for step in brief.steps):
            functions.append("\n".join(["def build():", *indent([*building, "return model"])]))
            building = ["model = build()"]
        self._steps = [each for step in brief.steps for each in steps.write(step)]
        inspects = type(adapter).inspecting is not Adapter.inspecting
        self._check = Check(brief, breach, steps, inspects)
        self._verdict = self._judge(self._check)
        folders = [f"{name} = tempfile.mkdtemp()" for name in steps.folders.values()]
        made = [*steps.start(0, building), *ranks.differences(brief)]
        self._start = ["torch.manual_seed(0)", *folders, *ranks.start(brief), *self._baseline(), *made, ""]
        self._blocks = [*classes.definitions(), *functions]
        own = [*self._blocks, *self._lines({}), *[ranks.forking(1)] * bool(brief.ranks)]
        self._definitions = Definitions(adapter, assigned_names("\n".join(own)))

    def copied(self) -> str:
        """The script that calls a copy of the adapter."""
        return self._assemble({})

    def recorded(self) -> str:
        """The script that makes the adapter's calls itself. This runs them, and changes the adapter."""
        if not self._brief.ranks:
            return self._assemble(self._record(self._start))
        calls = [step.action for step in self._steps if isinstance(step.action, Call)]
        # All the ranks have the same folders.
        folders = {
            line: f"{line.split()[0]} = {tempfile.mkdtemp()!r}" for line in self._start if _is_folder(line)
        }

        def record(rank: int) -> ranks.Statements:
            given = folders | {ranks.start(self._brief)[0]: f"rank = {rank}"}
            return [*self._record([given.get(line, line) for line in self._start]).values()]

        return self._assemble(
            dict(zip(calls, ranks.recorded_by_all(self._brief.ranks["count"], record), strict=True))
        )

    def _record(self, start: list[str]) -> dict[Call, list[str]]:
        session = Session(self._adapter, self._definitions, "\n".join([*self._blocks, *start]))

        def shorten_reads() -> None:
            if (reads := self._check.shortcut) and session.reads_alike(*reads):
                self._verdict = [line.replace(*reads) for line in self._verdict]

        for step in self._steps:
            last = step is self._steps[-1]
            if last and self._brief.shows_early:
                shorten_reads()
            session.take(step, last, fatal=last and self._breach.is_fatal)
        shorten_reads()
        # A check may read the adapter's own state, which the steps must then keep up to date.
        self._assemble(session.statements(()))
        return session.statements(self._definitions.members)

    def _lines(self, recorded: Mapping[Call, list[str]]) -> list[str]:
        lines, has_options = list(self._start), any(step.options for step in self._steps)
        for step in self._steps:
            action = step.action
            calls = recorded.get(action, [str(action)]) if isinstance(action, Call) else action
            is_early = self._brief.shows_early and step is self._steps[-1]
            lines += [*step.opening, *indent(self._verdict) * is_early, *step.before]
            if has_options and isinstance(action, Call) and action not in recorded:
                lines.append(f"vars(adapter)['_offcheck_chosen'] = {step.options!r}")
            if self._breach.subject["kind"] == "checkpoint-file" and "checkpoint" in used_names(*calls):
                lines.append("original = contents(checkpoint.parent)")
            if step is self._steps[-1] and not self._brief.at_end:
                if isinstance(action, Call) and not calls:
                    raise Unscriptable("the adapter makes no call in the step that fails")
                lines += self._last_step(calls)
            elif step.refused and calls:
                lines += ["with suppress(Exception):  # this step is invalid", *indent(calls)]
            else:
                lines += calls
        passed = "The output is right this time." if self._breach.is_a_race else "The bug does not show."
        together = ["dist.barrier()"] * bool(self._brief.ranks)
        verdict = [*together, *self._verdict] if self._verdict and not self._brief.shows_early else []
        return [*lines, "", *verdict, *together, f"print({passed!r})"]

    def _baseline(self) -> list[str]:
        if self._breach.subject["kind"] != "memory":
            return []
        device = self._breach.subject["device"]
        options = f"device={device!r}, dtype={dtype(self._brief.dtype)}"
        return [
            "torch.backends.cudnn.enabled = False  # its workspaces, and cuBLAS's, are not the library's",
            "os.environ['TORCH_CUBLAS_WORKSPACE_CACHE'] = '1'",
            f"nn.Linear(8, 8, {options})(torch.ones(2, 8, {options}))",
            f"baseline = allocated({device!r})",
        ]

    def _last_step(self, calls: list[str]) -> list[str]:
        if self._breach.is_an_error:
            if self._brief.raised is None:
                raise Unscriptable("the error came from an injected fault")
            error = self._brief.raised["error"]
            caught = [f"except {error}:"]
            if not hasattr(builtins, error):
                caught = ["except Exception as error:", f"    if type(error).__name__ != {error!r}:"]
                caught.append("        raise")
            report = ["traceback.print_exc()", f"sys.exit({f'BUG: a valid step raised {error}'!r})"]
            return ["try:", *indent(calls), *caught, *indent(report)]
        if self._breach.is_unrefused:
            refused = ["except Exception as error:", "    print('Refused:', error)"]
            taken = ["else:", "    sys.exit('BUG: an invalid step was not refused')"]
            return ["try:", *indent(calls), *refused, *taken]
        if self._breach.clause == "accepts-valid.no-hang":
            seconds = min(ranks.HANG_SECONDS, self._seconds) if self._brief.ranks else self._seconds
            # The barrier that follows must not answer a rank that still waits.
            apart = ["faulthandler.cancel_dump_traceback_later()", f"time.sleep({seconds + 1:g})"]
            watch = f"faulthandler.dump_traceback_later({seconds:g}, exit=True)  # exits with 1"
            return [watch, *calls, *apart * bool(self._brief.ranks)]
        if self._breach.subject.get("when") == "peak":
            reset = f"torch.cuda.reset_peak_memory_stats({self._breach.subject['device']!r})"
            return ["gc.collect()", reset, *calls]
        return calls

    def _judge(self, check: Check) -> list[str]:
        if self._breach.has_misplaced_weight or self._breach.is_a_race:
            return check.output()
        in_the_step = self._breach.is_an_error or self._breach.is_unrefused or self._breach.is_fatal
        return [] if in_the_step else check.write()

    def _assemble(self, recorded: Mapping[Call, list[str]]) -> str:
        guarded = self._breach.is_an_error and self._brief.steps[-1].op == "forward"
        lines = _without_unused(self._lines(recorded), guarded)
        first = [OTHER_ERRORS, *[CRASH] * (self._breach.clause == "accepts-valid.no-crash")]
        if self._brief.ranks:
            first[1:] = ["\n".join([*filter(_is_folder, lines), ranks.forking(self._brief.ranks["count"])])]
            lines = [line for line in lines if not _is_folder(line)]
        main = re.sub(r"\n{3,}", "\n\n", "\n".join(lines))
        standard, others, copies = self._definitions.needed_by("\n".join([*first, *self._blocks, main]))
        head = "\n\n".join(["\n".join(standard), *first, "\n".join(others)])
        return "\n\n\n".join([head, *copies, *self._blocks, main]) + "\n"


def _is_folder(line: str) -> bool:
    return line.endswith(" = tempfile.mkdtemp()")


def _without_unused(lines: list[str], guarded: bool) -> list[str]:
    """Drops the reference if nothing looks at it, and every output and folder that nothing uses.

    A `guarded` last forward runs on the reference first, so that an invalid one cannot pass for a bug.
    """
    needed = used_names(*(line for line in lines if not isinstance(line, Mirror)))
    compared = "expected" in needed
    mirrored = compared or guarded or bool(needed.intersection(REFERENCES))
    last = max((index for index, line in enumerate(lines) if isinstance(line, Expectation)), default=0)
    kept = []
    for index, line in enumerate(lines):
        if isinstance(line, Expectation) and not (index == last and (compared or guarded)):
            continue
        if _is_folder(line) and line.split()[0] not in needed:
            continue
        if mirrored or not isinstance(line, Mirror):
            named = compared and index >= last
            kept.append(line if named else re.sub(r"^( *)(output|expected) = ", r"\1", line))
    return kept
