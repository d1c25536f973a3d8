"""What the script of a case with several processes has besides."""

import ast
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from difflib import SequenceMatcher
from pathlib import Path

import torch.distributed as dist

from offcheck.scripts.brief import Brief, Step, Unscriptable
from offcheck.scripts.syntax import indent

Statements = list[list[str]]
"""The lines of each call."""
HANG_SECONDS = 5
"""A rank that waits this long for the others, in a step on a tiny model, will wait for ever."""
_NO_GRAD = "torch.set_grad_enabled(False)  # or gloo, unlike NCCL, cannot write to a parameter on a GPU"
_NEW_FOLDER = "tempfile.mkdtemp()"


def forking(count: int) -> str:
    """Goes before torch is imported, since CUDA does not survive a fork."""
    return f"""\
store, os.environ['GLOO_SOCKET_IFNAME'] = f'file://{{tempfile.mkdtemp()}}/store', 'lo'
for rank in range({count}):
    if not os.fork():
        break  # each rank goes on from here
else:
    ends = {{os.waitstatus_to_exitcode(os.wait()[1]) for _ in range({count})}} - {{0}}
    died = ends - {{1, 2}}
    sys.exit(f'BUG: a rank died, with status {{min(died)}}' if died else min(ends, default=0))"""


def joining(count: int) -> str:
    return f"""\
hook = sys.excepthook
dist.init_process_group('gloo', store, timedelta(seconds=60), {count}, rank)
sys.excepthook = hook  # torch's own would swallow the traceback"""


def start(brief: Brief) -> list[str]:
    uses_gpu = "cuda" in str([brief.device, *(step.action for step in brief.steps)])
    return [joining(brief.ranks["count"]), *[_NO_GRAD] * uses_gpu] if brief.ranks else []


def of_real_model(script: str, count: int, uses_gpu: bool) -> str:
    """The same script in several ranks, which have the same folders and wait for each save."""
    lines = script.replace(_NEW_FOLDER, "next(folders)").splitlines()
    module = ast.parse("\n".join(lines))
    imports = [each for each in module.body if isinstance(each, ast.Import | ast.ImportFrom)]
    standard = [each for each in imports if ast.unparse(each).split()[1] in sys.stdlib_module_names]
    first, last = min(each.lineno for each in imports if each not in standard) - 1, imports[-1].end_lineno
    saves = [
        it for it in ast.walk(module) if isinstance(it, ast.Expr) and ".save_pretrained(" in ast.unparse(it)
    ]
    for save in sorted(saves, key=lambda it: -it.lineno):
        lines.insert(save.end_lineno or 0, " " * save.col_offset + "dist.barrier()")
    needed = [f"import {name}" for name in ("os", "sys", "tempfile") if f"import {name}" not in lines]
    # A statement may run for the model and for its reference.
    folders = f"folders = iter([{_NEW_FOLDER} for _ in range({2 * script.count(_NEW_FOLDER)})])"
    before = [*needed, "from datetime import timedelta", folders, forking(count)]
    after = ["import torch.distributed as dist", "", joining(count)]
    after += [_NO_GRAD] * (uses_gpu and "set_grad_enabled(False)" not in script)
    return "\n".join([*lines[:first], *before, *lines[first:last], *after, *lines[last:], "dist.barrier()\n"])


def differences(brief: Brief) -> list[str]:
    """Follows the statements that build the model and its reference."""
    ranks = brief.ranks or {}
    lines = ["make_slices(model)"] * ranks.get("sliced", False)
    if kind := ranks.get("placeholders"):
        lines += ["if rank > 0:", f"    model = placeholders(model{', other_dtype=True' * (kind != 'meta')})"]
    return lines


def opening(brief: Brief, step: Step) -> list[str]:
    """Goes before a step."""
    together = ["dist.barrier()"] * (bool(brief.ranks) and step is not brief.steps[0])
    return together + [f"if rank == {step.late}:", "    time.sleep(1)  # it lags"] * (step.late is not None)


def recorded_by_all(count: int, record: Callable[[int], Statements]) -> Statements:
    """This process is the first rank. Where the others make other calls, the statements branch."""
    folder, os.environ["GLOO_SOCKET_IFNAME"] = tempfile.mkdtemp(), "lo"

    def take_part(rank: int) -> Statements:
        dist.init_process_group(
            "gloo", f"file://{folder}/store", timedelta(seconds=HANG_SECONDS), count, rank
        )
        return record(rank)

    others = []
    for rank in range(1, count):
        others.append(child := os.fork())
        if not child:
            with suppress(BaseException):
                Path(folder, str(rank)).write_text(json.dumps(take_part(rank)))
            os._exit(0)
    first = take_part(0)
    for child in others:
        os.waitpid(child, 0)
    rest = {
        file.read_text() if (file := Path(folder, str(rank))).exists() else "" for rank in range(1, count)
    }
    if len(rest) > 1 or "" in rest:
        raise Unscriptable("the later ranks have not recorded the same calls")
    return [_merged(ours, theirs) for ours, theirs in zip(first, json.loads(rest.pop()), strict=True)]


def _merged(first: list[str], others: list[str]) -> list[str]:
    ours, theirs, lines = _whole(first), _whole(others), []
    for kind, start, end, their_start, their_end in SequenceMatcher(None, ours, theirs).get_opcodes():
        a, b = ("\n".join(each).splitlines() for each in (ours[start:end], theirs[their_start:their_end]))
        if kind == "equal":
            lines += a
        else:
            lines += ["if rank == 0:", *indent(a)] * bool(a) + [
                "else:" if a else "if rank > 0:",
                *indent(b),
            ] * bool(b)
    return lines


def _whole(lines: list[str]) -> list[str]:
    """Each statement, with those inside it."""
    return re.findall(r"^\S.*(?:\n .*)*", "\n".join(lines), re.MULTILINE)
