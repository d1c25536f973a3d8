"""A correct prefetcher, but for its option `without`, which leaves out one of the calls that order its work.

Each module's parameters rest in pinned memory. While one module runs, a side stream loads the next. After a
module has run, another stream writes its parameters back, as it would for weights that training changes.
"""

from itertools import pairwise

import torch
from offcheck import Adapter, Declined, Options, Stored
from torch import nn
from torch.utils._pytree import tree_map_only

WAITS = ["wait-for-load", "record-for-compute", "wait-for-compute", "record-for-write-back"]
WAITS += ["wait-for-write-back", "host-waits"]


class Group:
    """The parameters of one module."""

    def __init__(self, module, device, streams, without):
        self.module, self.device, self.without = module, device, without
        self.loader, self.writer = streams
        own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
        self.host = {name: each.detach().cpu().contiguous().pin_memory() for name, each in own.items()}
        self.requires_grad = {name: each.requires_grad for name, each in own.items()}
        self.following, self.loaded, self.written = None, None, torch.cuda.Event()
        self.place({name: each.to("meta") for name, each in self.host.items()})

    def place(self, values):
        for name, value in values.items():
            self.module._parameters[name] = nn.Parameter(value, self.requires_grad[name])

    def load(self):
        if self.loaded is None:
            if self.without != "wait-for-write-back":
                self.loader.wait_event(self.written)
            with torch.cuda.stream(self.loader):
                self.loaded = {
                    name: each.to(self.device, non_blocking=True) for name, each in self.host.items()
                }
            self.ready = self.loader.record_event()

    def before(self, module, args, kwargs):
        compute = torch.cuda.current_stream(self.device)
        self.load()
        if self.without != "wait-for-load":
            compute.wait_event(self.ready)
        for each in self.loaded.values() if self.without != "record-for-compute" else ():
            each.record_stream(compute)
        self.place(self.loaded)
        if self.following:
            self.following.load()
        return tree_map_only(torch.Tensor, lambda x: x.to(self.device, non_blocking=True), (args, kwargs))

    def after(self, *_):
        if self.module.training:
            self.write_back()
        self.loaded = None
        self.place({name: each.to("meta") for name, each in self.host.items()})

    def write_back(self):
        if self.without != "wait-for-compute":
            self.writer.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.writer):
            for name, each in self.loaded.items():
                self.host[name].copy_(each, non_blocking=True)
                if self.without != "record-for-write-back":
                    each.record_stream(self.writer)
        self.written = self.writer.record_event()

    def read(self, name):
        if self.without != "host-waits":
            self.written.synchronize()
        return self.host[name].clone()


def prefetch(model, device, without=None, frozen=False):
    streams, groups = (torch.cuda.Stream(device), torch.cuda.Stream(device)), []
    for module in model.train(not frozen).modules():
        groups.append(group := Group(module, device, streams, without))
        vars(module)["group"] = group
        module.register_forward_pre_hook(group.before, with_kwargs=True)
        module.register_forward_hook(group.after)
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            module._buffers[name] = buffer.to(device)
    for group, following in pairwise(each for each in groups if each.host):
        group.following = following


def state(model):
    found = model.state_dict()
    for path, module in model.named_modules(remove_duplicate=False):
        if group := vars(module).get("group"):
            found |= {f"{path}.{name}".lstrip("."): group.read(name) for name in group.host}
    return found


class Toy(Adapter):
    claims = ("no-race", "same-output", "same-state", "accepts-valid", "round-trip.state")
    accepts = ("tower", "changed-calls", "late-tensor")
    rejects = ("disk", "child-read", "defaultdict-io")
    chosen = Options("offload", without=WAITS, frozen=[True]).for_streams("without")

    def offload(self, model, module, to, device, layout):
        if device.type == "cpu":
            raise Declined("streams take an accelerator")
        prefetch(model, device, **self.chosen)

    def read_state(self, model):
        return state(model)

    def stored(self, model, tensor):
        path, _, name = tensor.rpartition(".")
        group = vars(model.get_submodule(path)).get("group")
        return Stored("cpu", lambda: group.read(name)) if group and name in group.host else None
