"""Every public name in `torch.cuda` and its modules works when simulated, or raises `SimulatorError`."""

import enum
import importlib
import inspect
import pkgutil
import signal
import warnings
from contextlib import AbstractContextManager
from functools import partial

import pytest
import torch
from offcheck import simcuda
from offcheck.scripts.run import in_fork
from offcheck.simcuda import SimulatorError

PACKAGE = pkgutil.walk_packages(torch.cuda.__path__, "torch.cuda.")
MODULES = ["torch.cuda", *(each.name for each in PACKAGE if "._" not in each.name), "torch.accelerator"]
# Their members are the same on every device.
DEVICE_NEUTRAL = (
    BaseException,
    enum.Enum,
    torch.TypedStorage,
    torch.types.Storage,
    torch.amp.GradScaler,
    property,
)


def ones(device="cuda:0"):
    return torch.ones(2, 2, device=device)


def on_each_device():
    return [ones("cuda:0"), ones("cuda:1")]


def recorded():
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


def constant(value):
    return lambda: value


# A valid argument for each parameter, by its name. "function.parameter" comes first, and is always passed.
ARGUMENTS = {
    **dict.fromkeys(("device", "mem_ptr", "res", "code"), constant(0)),
    **dict.fromkeys(("peer_device", "seed", "size", "count", "duration", "iterations"), constant(1)),
    **dict.fromkeys(("buffer_size", "debug_mode", "range_id", "data_ptr", "value"), constant(1)),
    **dict.fromkeys(("enable", "enabled"), constant(True)),
    **dict.fromkeys(("msg", "annotation", "path", "filename"), constant("file")),
    **dict.fromkeys(("fn", "bwd", "func", "callables"), constant(torch.neg)),
    **dict.fromkeys(("obj", "tensor"), ones),
    **dict.fromkeys(("tensors", "inputs"), on_each_device),
    **dict.fromkeys(("event", "end_event"), recorded),
    **dict.fromkeys(("devices", "broadcast.devices", "scatter.devices"), constant([0, 1])),
    "stream": lambda: torch.cuda.Stream(),
    "fraction": constant(0.5),
    "handle": constant(bytes(64)),
    "new_state": lambda: torch.cuda.get_rng_state(),
    "new_states": lambda: torch.cuda.get_rng_state_all(),
    "sample_args": lambda: (ones(),),
    "cuda_graph": lambda: torch.cuda.CUDAGraph(),
    "pool": lambda: torch.cuda.MemPool(),
    "allocator": lambda: torch.cuda.memory._get_current_allocator(),
    "broadcast_coalesced.tensors": lambda: [ones()],
    "reduce_add_coalesced.inputs": lambda: [[each] for each in on_each_device()],
}


def call(function, name):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        parameters = []
    arguments = []
    for each in parameters:
        is_needed = each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        if is_needed or f"{name}.{each.name}" in ARGUMENTS:
            arguments.append((ARGUMENTS.get(f"{name}.{each.name}") or ARGUMENTS[each.name])())
    result = function(*arguments)
    if isinstance(result, AbstractContextManager):
        with result:
            pass
    return result


def use_member(cls, member):
    is_of_class = isinstance(inspect.getattr_static(cls, member), classmethod | staticmethod)
    found = getattr(cls if is_of_class else call(cls, cls.__name__), member)
    if callable(found):
        call(found, member)


def outcome(work, *arguments):
    try:
        work(*arguments)
    except SimulatorError:
        return "gap"
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "works"


def outcomes(public):
    warnings.simplefilter("ignore")
    # A library that looks for the driver can wait for ever.
    signal.alarm(120)
    found = {}
    for name, value in public.items():
        found[name] = outcome(call, value, name)
        if type(value) is not type(torch.FloatTensor) and isinstance(value, type):
            members = () if issubclass(value, DEVICE_NEUTRAL) else dir(value)
            found |= {f"{name}.{it}": outcome(use_member, value, it) for it in members if it[0] != "_"}
    return found


def test_what_is_public_works_or_is_a_gap(tmp_path, monkeypatch):
    simcuda.install(2)
    monkeypatch.chdir(tmp_path)
    found = {}
    for module in MODULES:
        public = {
            name: value
            for name, value in vars(importlib.import_module(module)).items()
            if name[0] != "_" and callable(value) and value is not torch.Tensor
            if str(value.__module__).startswith(("torch", "offcheck"))
        }
        # Many of the calls change a setting of the process.
        found |= {f"{module}.{name}": it for name, it in in_fork(partial(outcomes, public)).items()}
    wrong = [f"{name}: {it}" for name, it in found.items() if it not in ("works", "gap")]
    assert not wrong, "\n".join(wrong)
    assert found["torch.cuda.streams.Event.record"] == found["torch.cuda.comm.reduce_add"] == "works"
    assert found["torch.cuda.memory.MemPool"] == found["torch.cuda.Event.ipc_handle"] == "gap"


@pytest.mark.parametrize(("name", "neutral"), [("Stream", torch.Stream), ("Event", torch.Event)])
def test_streams_and_events_have_every_member_of_the_real_ones(name, neutral):
    simcuda.install(2)
    real = [each for each in neutral.__subclasses__() if each.__name__ == f"_Cuda{name}Base"]
    assert bool(real) == torch.backends.cuda.is_built()
    assert {member for each in real for member in dir(each)} <= set(dir(getattr(torch.cuda, name)))
