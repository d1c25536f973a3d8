"""A library that keeps weights in memory which all ranks share. Its option `bug` plants one."""

import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from offcheck import Adapter, Options, Stored
from torch import nn
from tqdm.auto import tqdm

LEAKED = []
# Its first use makes the lock of all progress bars, which a rank then holds as it dies.
tqdm.get_lock()


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def shared(value):
    if not dist.is_initialized():
        return value.detach().clone()
    sent = [None]
    if rank() == 0:
        value = value.detach().clone(memory_format=torch.contiguous_format)
        sent = [(value.untyped_storage()._share_filename_cpu_(), value.dtype, value.shape)]
    dist.broadcast_object_list(sent)
    if rank() > 0:
        handle, dtype, shape = sent[0]
        value = torch.empty(0, dtype=dtype).set_(
            torch.UntypedStorage._new_shared_filename_cpu(*handle), 0, shape
        )
    dist.barrier()
    return value


class Toy(Adapter):
    ranks = True
    claims = ("accepts-valid", "same-state.values", "bounded-memory.shared", "bounded-memory.shared-freed")
    placing = Options("offload", bug=["copies", "leaks", "waits", "dies", "sleeps", "raises", "zeroes"])
    writing = Options("update", bug=["hasty", "local"])

    def offload(self, model, module, to, device, layout):
        bug = self.placing.get("bug")
        with open(Path(__file__).with_name("pids"), "a") as pids:
            print(os.getpid(), file=pids)
        for each in tqdm(model.modules(), disable=True):
            for name, old in each.named_parameters(recurse=False):
                value = shared(old * 0 if bug == "zeroes" else old)
                LEAKED.extend([value] * (bug == "leaks"))
                each._parameters[name] = nn.Parameter(value.clone() if bug == "copies" else value, False)
        model.offloaded = True
        if rank() == 1 and bug == "waits":
            dist.barrier()
        elif rank() == 1 and bug == "dies":
            with tqdm.get_lock():
                os.kill(os.getpid(), signal.SIGKILL)
        elif rank() == 1 and bug == "sleeps":
            time.sleep(600)
        elif rank() == 1 and bug == "raises":
            raise ValueError("only here")
        if bug in ("dies", "sleeps", "raises") and dist.is_initialized():
            dist.barrier()

    def update(self, model, tensor, value):
        bug, path, name = self.writing.get("bug"), *tensor.rsplit(".", 1)
        if bug != "hasty":
            dist.barrier()
        if rank() == 0 and bug == "local":
            model.get_submodule(path)._parameters[name] = nn.Parameter(value, False)
        elif rank() == 0:
            model.get_parameter(tensor).data.copy_(value)
        dist.barrier()

    def stored(self, model, tensor):
        return Stored("cpu", lambda: model.get_parameter(tensor)) if hasattr(model, "offloaded") else None
