"""Changes to a model under accelerate's hooks that may cure it. The lines that are shown are run."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn

from offcheck.contract import DeviceMap
from offcheck.models.steps import arguments, blocks_of, root_of
from offcheck.ways import Way
from offcheck.wire import Json

_MOST_KEPT = 10
"""A longer list is no advice that anyone would follow."""

_KEEP = """\
for name, module in {owner}.named_modules():  # after loading
    hook = getattr(module, "_hf_hook", None)
    if name.endswith({names}) and getattr(hook, "offload", False):
        hook.pre_forward(module)
        hook.offload = False"""

_SAME_DEVICE = """\
for module in model.modules():  # after loading
    if hasattr(module, "_hf_hook"):
        module._hf_hook.io_same_device = True"""


def suggested(model: Any, clues: list[Json], preloads: bool, accelerators: int) -> Iterator[Json]:
    """The most modest first. A clue may have the `module` that ran, the `tensor` and the `line`."""
    modules = dict(root_of(model).named_modules(remove_duplicate=False))
    if accelerators > 1 and isinstance(model, nn.Module):
        yield _cure(
            "same-device", "Have each module return its output on the GPU of its input.", _SAME_DEVICE
        )
    holding = {
        path for path, module in modules.items() if [*module.parameters(False), *module.buffers(False)]
    }
    blocks = [path for path, module in modules.items() if type(module).__name__ in blocks_of(model)]
    named = [path for clue in clues for path in _named_by(clue, modules) if path in holding]
    around = [path for clue in clues for path in _around(clue["module"], modules, blocks) if path in holding]
    also = _loaded_whole(clues, modules) if preloads else None
    for kind, paths in (("keep", named), ("keep-around", [*named, *around])):
        ends = [*dict.fromkeys(_end_of(path, model) for path in paths if path)]
        if 0 < len(ends) <= _MOST_KEPT and not all(
            it.endswith(tuple(end for _, end in ends)) for it in holding
        ):
            advice = f"Keep {_listed([end for _, end in ends])} loaded."
            yield _cure(kind, advice, _keeping(ends)) | {"also": also}
    yield from filter(None, [also])


def placed(way: Way, offered: dict[str, Any], like: Any, cure: Json | None) -> Any:
    """The model as a way places it, with the cure if there is one. `like` is a plain model of its kind."""
    if cure and (whole := cure["whole"]):
        offered = offered | {"blocks": [*offered["blocks"], *whole]}
        offered["device_map"] = _unsplit(offered.get("device_map", {}), like, whole)
        if offered["model"] is not None:
            offered["model"]._no_split_modules = [*blocks_of(like), *whole]
    model = way.place(**arguments(way.place, offered))
    if cure:
        exec(cure["lines"], {"model": model, "pipe": model})
    return model


def _unsplit(device_map: DeviceMap, model: Any, classes: Collection[str]) -> DeviceMap:
    """With one key for each module of these classes, which goes where the last of its parts did."""
    whole = [path for path, module in root_of(model).named_modules() if type(module).__name__ in classes]
    return {next((it for it in whole if key.startswith(f"{it}.")), key): to for key, to in device_map.items()}


def _cure(kind: str, advice: str, lines: str, whole: Collection[str] = ()) -> Json:
    return {"kind": kind, "advice": advice, "lines": lines, "whole": [*whole], "also": None}


def _named_by(clue: Json, modules: dict[str, nn.Module]) -> list[str]:
    """The modules that have the tensor or that the line names, or else that which gives a `device`."""
    running = clue["module"] if clue["module"] in modules else ""
    prefix = running and f"{running}."
    in_line = re.findall(r"\bself\.([\w.]+)\.(?:weight|bias)\b", clue["line"] or "")
    named = [prefix + name for name in in_line if prefix + name in modules]
    named += [clue["tensor"].rpartition(".")[0]] if clue["tensor"] else []
    return (
        named or [(prefix + name).rpartition(".")[0] for name, _ in modules[running].named_parameters()][:1]
    )


def _around(running: str | None, modules: Collection[str], blocks: list[str]) -> list[str]:
    """All that is in the running module, and not in a block below it."""
    if running is None:
        return []
    below = tuple(f"{block}." for block in blocks if block != running and _is_within(block, running))
    return [path for path in modules if _is_within(path, running) and not f"{path}.".startswith(below)]


def _is_within(path: str, above: str) -> bool:
    return not above or f"{path}.".startswith(f"{above}.")


def _end_of(path: str, model: Any) -> tuple[str, str]:
    """Who has the module, and what follows the number of its layer, since the real model has more layers."""
    owner, inner = "model", path
    if not isinstance(model, nn.Module):
        component, _, inner = path.partition(".")
        owner = f"pipe.{component}" if component.isidentifier() else f"getattr(pipe, {component!r})"
    return owner, re.sub(r"^.*\.\d+\.(?=.*[^\d.])", "", inner)


def _keeping(ends: list[tuple[str, str]]) -> str:
    def loop(owner: str) -> str:
        names = [json.dumps(end) for its, end in ends if its == owner]
        return _KEEP.format(owner=owner, names=names[0] if len(names) == 1 else f"({', '.join(names)})")

    return "\n".join(map(loop, dict.fromkeys(owner for owner, _ in ends)))


def _loaded_whole(clues: list[Json], modules: dict[str, nn.Module]) -> Json | None:
    """For modules that read a child's tensor, or that a map has cut."""
    readers = [clue["module"] for clue in clues]
    if not all(path and path in modules and modules[path]._modules for path in readers):
        return None
    classes = sorted({type(modules[path]).__name__ for path in readers})
    advice = f"Pass `preload_module_classes={json.dumps(classes)}`, and as `no_split_module_classes` too."
    return _cure("whole", advice, "", classes)


def _listed(names: list[str]) -> str:
    *most, last = (f"`{name}`" for name in names)
    return f"{', '.join(most)} and {last}" if most else last
