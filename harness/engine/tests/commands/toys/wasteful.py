"""A correct offloader, but for its option `waste`, which makes it do needless work of one kind."""

import numpy
import torch
from offcheck import Adapter, Options, Stored
from torch import nn
from torch.utils._pytree import tree_map_only


class Kept:
    def __init__(self, value, file):
        self.value, self.file, self.requires_grad = value.detach().cpu(), file, value.requires_grad
        if file:
            self.value.contiguous().flatten().view(torch.uint8).numpy().tofile(file)
            self.value = self.value.to("meta")

    def read(self):
        if not self.file or not self.value.numel():
            return torch.empty_like(self.value, device="cpu") if self.file else self.value
        data = torch.from_numpy(numpy.fromfile(self.file, numpy.uint8))
        return data.view(self.value.dtype).view(self.value.shape)


def attach(module, device, folder, waste=None, unused=None):
    def place(value_of):
        for name, each in kept.items():
            module._parameters[name] = nn.Parameter(value_of(each), each.requires_grad)

    def before(module, args, kwargs):
        for each in kept.values():
            if waste == "moves":
                each.read().to(device)
            for _ in range(8 if waste == "allocates" else 0):
                torch.empty_like(each.value, device="cpu")
        place(lambda each: each.read().to(device))
        return tree_map_only(torch.Tensor, lambda x: x.to(device), (args, kwargs))

    own = module.named_parameters(recurse=False, remove_duplicate=False)
    kept = {name: Kept(value, folder and folder / f"{id(module)}.{name}") for name, value in own}
    vars(module).update(kept=kept, waste=waste)
    module.register_forward_pre_hook(before, with_kwargs=True)
    module.register_forward_hook(lambda *_: place(lambda each: each.value.to("meta")))
    place(lambda each: each.value.to("meta"))
    for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
        module._buffers[name] = buffer.to(device)


def is_offloaded(module):
    kept = vars(module).get("kept", {})
    if vars(module).get("waste") == "reads":
        [each.read() for each in kept.values()]
    return bool(kept)


def never_called():
    return None


class Toy(Adapter):
    claims = (
        *("same-output", "same-state", "accepts-valid", "placement.parameters", "placement.answers"),
        *("bounded-memory.peak", "bounded-memory.leak", "bounded-memory.disk"),
        *("bounded-memory.moved", "bounded-memory.read", "bounded-memory.allocated"),
    )
    offloading_code = ("*.py", "!Toy.*")
    chosen = Options("offload", waste=["moves", "reads", "allocates", "nothing"])

    def offload(self, model, module, to, device, layout):
        for each in model.get_submodule(module).modules():
            attach(each, device, layout.folder if to == "disk" else None, **self.chosen)

    def is_offloaded(self, model, module):
        return is_offloaded(model.get_submodule(module))

    def stored(self, model, tensor):
        path, _, name = tensor.rpartition(".")
        kept = vars(model.get_submodule(path)).get("kept", {}).get(name)
        return kept and Stored("disk" if kept.file else "cpu", kept.read)
