"""A small library and its adapter in one. What `usable_device` is asked for picks a way to misbehave."""

import json
import os
import signal
import sys
from contextlib import contextmanager
from typing import ClassVar

import torch
from offcheck import Adapter, Declined, Refused, Stored

print("noise on import")


class Stale(KeyError):
    pass


def throw(error):
    raise error


def noise():
    print("noise from print")
    os.write(1, b"noise on the descriptor\n")
    return "cpu" if sys.stdin.read() == "" else "cuda:0"


MISCHIEF = {
    "noise": noise,
    "library": lambda: torch.nn.Linear(2, 2).load_state_dict({}),
    "kernel": lambda: torch.ones(2) + torch.ones(3),
    "declined": lambda: throw(Declined("no promise")),
    "typed": lambda: throw(Stale("later write")),
    "surrogate": lambda: throw(OSError("\udcff")),
    "meta": lambda: torch.device("meta"),
    "typo": lambda: torch.nn.Identity().wieght,
    "bad-call": lambda: json.loads(),
    "bad-refusal": lambda: throw(Refused("too-big")),
    "stub": lambda: throw(NotImplementedError()),
    "no-data": lambda: torch.empty(1, device="meta").cpu(),
    "bad-stored": lambda: Stored("cpu", torch.ones(1)),
    "wrong-type": lambda: [0],
    "abort": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exit": lambda: sys.exit(3),
    "pid": lambda: throw(OSError(os.getpid())),
}


class Toy(Adapter):
    name = "toy"
    packages = ("torch",)
    claims = ("atomic-commit", "accepts-valid.no-error")
    accepts = ("graph", "out-of-memory")
    refusals: ClassVar = {Stale: "superseded"}
    copies = True

    def usable_device(self, model, module):
        return MISCHIEF[module]()

    def remove(self, model):
        return model.to("cpu")

    def checkout(self, model, tensor):
        return tensor, model.get_parameter(tensor).detach().clone()

    def commit(self, model, transaction, value):
        parameter = model.get_parameter(transaction)
        if value.shape != parameter.shape:
            raise Refused("wrong-shape")
        parameter.data.copy_(value)

    def is_offloaded(self, model, module):
        return not model.get_parameter(module).is_contiguous()

    def delete_module(self, model, module):
        delattr(model, module)

    @contextmanager
    def keep_loaded(self, model):
        handle = model.register_forward_pre_hook(lambda *_: None)
        yield
        handle.remove()

    def reopen(self, folder):
        return {"a.weight": torch.tensor(json.loads((folder / "store").read_text()))}
