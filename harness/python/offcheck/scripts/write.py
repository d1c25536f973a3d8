"""From a finding to the text of its script."""

import builtins
import re
from dataclasses import dataclass

from offcheck.scripts import checks, tree
from offcheck.scripts.brief import Breach, Brief, Unscriptable, modules
from offcheck.scripts.checks import Check
from offcheck.scripts.classes import Classes
from offcheck.scripts.helpers import HELPERS, IMPORTS, STANDARD_MODULES
from offcheck.scripts.libraries.base import Library
from offcheck.scripts.steps import REFERENCES, Expectation, Mirror, Steps
from offcheck.scripts.syntax import dtype, free_names, indent, literal

_RAISES = ("accepts-valid.no-error", "map-valid.runs", "recovers.next-step")
# offcheck's own layers raise this. torch's may compute with such a weight, and give nonsense.
_MISPLACED_WEIGHT = "but the module's input is on"
_OTHER_ERRORS = """\
# Python exits with 1 after any error, and here 1 is only for the bug.
sys.excepthook = lambda *error: (sys.__excepthook__(*error), sys.exit(2))"""
_CRASH = """\
if os.fork():  # the child does the work, and this process sees how it ends
    status = os.waitstatus_to_exitcode(os.wait()[1])
    sys.exit(status if status >= 0 else f"BUG: the process died of signal {-status}")"""


@dataclass(frozen=True)
class Script:
    breach: Breach
    code: str
    """All but the header."""
    sign: str
    """What its output must contain, if it is to count as having shown the finding."""


def write(brief: Brief, breach: Breach, library: Library, seconds: float) -> Script:
    """Raises `Unscriptable` if there can be none. A step that takes over `seconds` hangs."""
    classes = Classes(brief, _watched(brief, breach))
    steps = Steps(brief, library, classes)
    building, definitions = tree.build(brief.tree, "model", classes), []
    if brief.has("build"):
        definitions.append("\n".join(["def build():", *indent([*building, "return model"])]))
        building = ["model = build()"]
    lines = ["torch.manual_seed(0)", *_baseline(brief, breach), *steps.start(0, building), ""]
    for step in brief.steps:
        written = steps.write(step)
        lines += written.before
        if breach.clause == "round-trip.untouched" and step.op == "load":
            lines.append("original = contents(os.path.dirname(checkpoint))")
        if step is brief.steps[-1] and not brief.at_end:
            lines += _last_step(brief, breach, written.calls, seconds)
        elif step.refused:
            lines += ["with contextlib.suppress(Exception):  # this step is invalid", *indent(written.calls)]
        else:
            lines += written.calls
    lines += [
        "",
        *_verdict(brief, breach, Check(brief, breach, library, steps)),
        'print("The bug does not show.")',
    ]
    lines = _without_unused(lines, guarded=breach.clause in _RAISES and brief.steps[-1].op == "forward")
    used = free_names("\n".join(lines))
    folders = [f"{name} = tempfile.mkdtemp()" for name in steps.folders.values() if name in used]
    main = re.sub(r"\n{3,}", "\n\n", "\n".join([lines[0], *folders, *lines[1:]]))
    code = _assemble([*classes.definitions(), *definitions, main], library, breach)
    return Script(breach, code, _sign(brief, breach))


def _watched(brief: Brief, breach: Breach) -> int | None:
    if not breach.subject.startswith("the input of "):
        return None
    path = checks.module_path(breach.subject.removeprefix("the input of "))
    return int(dict(modules(brief.steps[-1].tree))[path]["id"])


def _baseline(brief: Brief, breach: Breach) -> list[str]:
    if (device := checks.measured_device(breach)) is None:
        return []
    options = f"device={literal(device)}, dtype={dtype(brief.dtype)}"
    return [
        "torch.backends.cudnn.enabled = False  # its workspaces, and those of cuBLAS, are not the library's",
        f"nn.Linear(8, 8, {options})(torch.ones(2, 8, {options}))",
        f"baseline = allocated({literal(device)})",
    ]


def _last_step(brief: Brief, breach: Breach, calls: list[str], seconds: float) -> list[str]:
    if breach.clause in _RAISES:
        if brief.raised is None:
            raise Unscriptable("the error came from an injected fault")
        error = brief.raised["error"]
        caught = [f"except {error}:"]
        if not hasattr(builtins, error):
            caught = [
                "except Exception as error:",
                f"    if type(error).__name__ != {literal(error)}:",
                "        raise",
            ]
        report = ["traceback.print_exc()", f'sys.exit("BUG: a valid step raised {error}")']
        return ["try:", *indent(calls), *caught, *indent(report)]
    if breach.clause == "fails-closed.refused":
        taken = 'sys.exit("BUG: an invalid step was not refused")'
        return [
            "try:",
            *indent(calls),
            "except Exception as error:",
            '    print("Refused:", error)',
            "else:",
            f"    {taken}",
        ]
    if breach.clause == "accepts-valid.no-hang":
        return [f"faulthandler.dump_traceback_later({seconds:g}, exit=True)  # exits with 1", *calls]
    if breach.subject.startswith("the peak on "):
        return [
            "gc.collect()",
            f"torch.cuda.reset_peak_memory_stats({literal(checks.measured_device(breach))})",
            *calls,
        ]
    return calls


def _verdict(brief: Brief, breach: Breach, check: Check) -> list[str]:
    if breach.clause in _RAISES and _MISPLACED_WEIGHT in breach.observed:
        return check.output()
    if breach.clause in (*_RAISES, "fails-closed.refused") or breach.clause.startswith("accepts-valid"):
        return []
    return check.write()


def _sign(brief: Brief, breach: Breach) -> str:
    """An error of the right type from another function is another bug."""
    origin = brief.raised and brief.raised["origin"]
    if breach.clause in _RAISES and origin and _MISPLACED_WEIGHT not in breach.observed:
        return f", in {origin.rpartition('.')[2]}\n"
    return "Timeout" if breach.clause == "accepts-valid.no-hang" else "BUG: "


def _without_unused(lines: list[str], guarded: bool) -> list[str]:
    """Drops the reference if nothing looks at it, and every output that nothing looks at.

    A `guarded` last forward runs on the reference first, so that an invalid one cannot pass for a bug.
    """
    needed = free_names("\n".join(line for line in lines if not isinstance(line, Mirror)))
    compared = "expected" in needed
    mirrored = compared or guarded or bool(needed.intersection(REFERENCES))
    last = max((index for index, line in enumerate(lines) if isinstance(line, Expectation)), default=0)
    kept = []
    for index, line in enumerate(lines):
        if isinstance(line, Expectation) and not (index == last and (compared or guarded)):
            continue
        if mirrored or not isinstance(line, Mirror):
            named = compared and index >= last
            kept.append(line if named else re.sub(r"^( *)(output|expected) = ", r"\1", line))
    return kept


def _assemble(blocks: list[str], library: Library, breach: Breach) -> str:
    """Puts before the blocks the helpers and imports that they name."""
    helpers, chosen = {**HELPERS, **library.helpers}, set[str]()
    first = [_OTHER_ERRORS, *([_CRASH] if breach.clause == "accepts-valid.no-crash" else [])]
    used = free_names("\n".join([*first, *blocks]))
    while more := (used & helpers.keys()) - chosen:
        chosen |= more
        used |= free_names("\n".join(helpers[name] for name in more))
    imports, sources = {**IMPORTS, **library.imports}, dict[str, list[str]]()
    for name in sorted(used & imports.keys()):
        sources.setdefault(imports[name], []).append(name)
    head = [
        "\n".join(f"import {name}" for name in STANDARD_MODULES if name in used),
        *first,
        "\n".join(
            [
                "import torch",
                *(f"from {module} import {', '.join(sources[module])}" for module in sorted(sources)),
            ]
        ),
    ]
    return (
        "\n\n\n".join(
            ["\n\n".join(head), *(text for name, text in helpers.items() if name in chosen), *blocks]
        )
        + "\n"
    )
