"""An offcheck adapter. It passes as it is:

    offcheck run THIS_FILE

Then replace the toy library with yours, and follow the numbered comments. The guide is docs/adapters.md,
and `help(offcheck.Adapter)` describes every operation.
"""

from typing import Any

import torch
from offcheck import Adapter, Layout, Stored, Tier
from torch import nn
from torch.utils._pytree import tree_map_only


# 1. Delete this toy, and import your library.
class ToyOffloader:
    """Keeps a module's own parameters in host memory, and loads them for each call."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        parameters = module.named_parameters(recurse=False, remove_duplicate=False)
        self.values = {name: nn.Parameter(p.cpu(), p.requires_grad) for name, p in parameters}
        self.device = device
        self.place(module, "meta")
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            module._buffers[name] = buffer.to(device)
        module.register_forward_pre_hook(self.before, with_kwargs=True)
        module.register_forward_hook(lambda module, *_: self.place(module, "meta"))
        vars(module)["toy_offloader"] = self

    def place(self, module: nn.Module, device: torch.device | str) -> None:
        for name, value in self.values.items():
            module._parameters[name] = nn.Parameter(value.to(device), value.requires_grad)

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        self.place(module, self.device)
        return tree_map_only(torch.Tensor, lambda x: x.to(self.device), (args, kwargs))


class MyAdapter(Adapter):
    # 2. Name the library. Errors are located in the package of this name, unless you set `packages`.
    name = "toy"
    version = "0"

    # 3. Claim what the library promises: whole invariants, or single clauses. Only these can fail a
    # run. To be told about others all the same, list them in `advisories`. Drop "stays-meta.parameters"
    # if your library leaves host tensors in its modules, where the toy leaves meta placeholders.
    claims = (
        "stays-meta.parameters",
        "same-output",
        "same-state",
        "placement.parameters",
        "placement.execution",
        "accepts-valid",
        "bounded-memory.leak",
    )

    # 4. Keep out of the cases what the library does not support. To let in more, such as
    # "partial-offload" or "out-of-memory", list it in `accepts`.
    rejects = ("disk",)

    # 5. Each method that you define is an operation that cases will use. Call the library as its users
    # would, repair nothing, and let its errors through. Good ones to add next are `remove`, `dispatch`
    # and `update`.
    def offload(self, model: nn.Module, module: str, to: Tier, device: torch.device, layout: Layout) -> None:
        for each in model.get_submodule(module).modules():
            ToyOffloader(each, device)

    # 6. Say where the value of an offloaded tensor rests, and how to read it. `None` means that the
    # tensor is not offloaded.
    def stored(self, model: nn.Module, tensor: str) -> Stored | None:
        path, _, name = tensor.rpartition(".")
        offloader = vars(model.get_submodule(path)).get("toy_offloader")
        if offloader is None or name not in offloader.values:
            return None
        return Stored("cpu", lambda: offloader.values[name])
