"""The installed accelerate with planted bugs. The name of a model's first child picks the bug."""

import contextlib
import functools
import importlib
import os
import signal
import sys
from pathlib import Path

import torch

sys.path.remove(str(Path(__file__).parents[1]))
del sys.modules["accelerate"]
accelerate = importlib.import_module("accelerate")


def first(model):
    return next(model.named_children(), ("", None))


def plant(function, bugs, choose=lambda model: first(model)[0]):
    """Each bug is given the real call, and then its arguments."""

    @functools.wraps(function)
    def planted(model, *args, **kwargs):
        real = functools.partial(function, model, *args, **kwargs)
        return bugs.get(choose(model), lambda real, *_, **__: real())(real, model, *args, **kwargs)

    for name, module in list(sys.modules.items()):
        if name.startswith("accelerate") and vars(module).get(function.__name__) is function:
            setattr(module, function.__name__, planted)


def afterwards(damage):
    return lambda real, model, *args, **kwargs: (real(), damage(model, *args, **kwargs))[0]


def to_model(damage):
    return afterwards(lambda model, *_, **__: damage(model))


def load_for_good(model):
    layer = first(model)[1]
    layer._hf_hook.pre_forward(layer)


def add_hook(model):
    model.b.register_forward_pre_hook(lambda *_: None)


def waste(*_):
    torch.empty(1 << 20, device="cuda:0")


def run_on_host(model):
    layer = first(model)[1]
    layer._hf_hook.execution_device = "cpu"


def append_to(checkpoint):
    with open(checkpoint, "ab") as file:
        file.write(b" ")


plant(
    accelerate.dispatch_model,
    {
        "not_meta": to_model(load_for_good),
        "wrong_value": to_model(lambda model: first(model)[1]._hf_hook.weights_map["weight"].add_(1)),
        "wrong_output": to_model(lambda model: model.register_forward_hook(lambda *call: call[2] + 1)),
        "wrong_dtype": to_model(lambda model: model.register_forward_hook(lambda *call: call[2].double())),
        "boxed": to_model(lambda model: model.register_forward_hook(lambda *call: [call[2]])),
        "frozen": to_model(lambda model: model.b.weight.requires_grad_(False)),
        "extra_name": to_model(lambda model: model.b.register_buffer("extra", torch.ones(1))),
        "recast": to_model(lambda model: setattr(model.b.weight, "data", model.b.weight.data.half())),
        "misplaced": to_model(lambda model: model.b.to("cpu")),
        "on_host": to_model(run_on_host),
        "hooked": to_model(add_hook),
        "wasteful": to_model(lambda model: model.register_forward_pre_hook(waste)),
        "leaky": to_model(lambda model: setattr(model, "kept", [torch.empty(1 << 20, device="cuda:0")])),
        "litter": afterwards(lambda *_, offload_dir, **__: Path(offload_dir, "x").write_bytes(bytes(99999))),
        "raises": lambda *_, **__: [][0],
        "crashes": lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL),
    },
)
plant(accelerate.utils.modeling.check_device_map, {"lenient": lambda *_: None})
plant(accelerate.hooks.remove_hook_from_module, {"sticky": to_model(add_hook)})
plant(
    accelerate.load_checkpoint_and_dispatch,
    {"scribbles": afterwards(lambda _, file, *a, **k: append_to(file))},
)
plant(
    accelerate.infer_auto_device_map,
    {
        "greedy": lambda *_, **__: {"": 0},
        "forgetful": lambda *_, **__: {"b": 0},
        "parting": lambda *_, **__: {"parting": "cpu", "b": "disk"},
    },
)


# These get a layer and not the model, so they misbehave for one kind of layer.
def kind(layer):
    return type(layer).__name__


plant(accelerate.utils.has_offloaded_params, {"Conv1d": lambda real, _: not real()}, kind)
plant(accelerate.utils.align_module_device, {"Embedding": lambda *_: contextlib.nullcontext()}, kind)
