"""Backends that offer every operation, and do the same thing whatever they are asked."""

from contextlib import nullcontext

import torch
from offcheck import Adapter
from offcheck.worker.declaration import METHODS
from offcheck.worker.vocabulary import CLAUSES, OPT_IN_FEATURES


def first_device(model):
    return next((str(each.device) for each in (*model.parameters(), *model.buffers())), "cpu")


NOTHING = {
    "infer_map": lambda model: {},
    "plan": lambda model: {},
    "read_state": lambda model: {},
    "usable_device": lambda model: "cpu",
    "is_offloaded": lambda model: False,
    "checkout": lambda model: (None, torch.zeros(1)),
    "load_module": lambda model: nullcontext(),
    "keep_loaded": lambda model: nullcontext(),
}
CONSTANT = {
    **NOTHING,
    "infer_map": lambda model: {"": first_device(model)},
    "plan": lambda model: {"": "cpu"},
    "is_offloaded": lambda model: True,
}


def refuse(model):
    raise RuntimeError("no")


REFUSING = dict.fromkeys(METHODS.values(), refuse)


def lazy(answers):
    def method(name):
        return lambda self, model, *_: answers.get(name, lambda model: None)(model)

    return {name: method(name) for name in METHODS.values() if name != "copy"}


class Base(Adapter):
    claims = ("accepts-valid.no-crash",)
    advisories = tuple(clause for clause in CLAUSES if clause != "accepts-valid.no-crash")
    accepts = tuple(OPT_IN_FEATURES - {"kill"})
    copies = True

    def stored(self, model, tensor):
        return None
