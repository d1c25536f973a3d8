"""A small library that infers maps, plans and aligns graphs, with faults that need one shape each."""

from functools import partial

import torch
from offcheck import Adapter
from torch import fx
from torch.utils._pytree import tree_leaves, tree_map_only

SHAPES = ("scattered", "view-tie", "keyword-only-node", "method-node", "graph-twice")


def own_tensors(module):
    slots = {**module._parameters, **module._buffers}
    return {name: tensor for name, tensor in slots.items() if tensor is not None}


def infer_map(module, faulty, path=""):
    prefix = f"{path}." if path else ""
    devices = {str(tensor.device) for tensor in (*module.parameters(), *module.buffers())}
    if len(devices) == 1 or not (devices or path):
        return {path: min(devices, default="cpu")}
    # Fault: a module that is split up loses its buffers.
    kept = {name: t for name, t in own_tensors(module).items() if not faulty or name in module._parameters}
    found = {prefix + name: str(tensor.device) for name, tensor in kept.items()}
    for name, child in module._modules.items():
        if child is not None:
            found |= infer_map(child, faulty, prefix + name)
    return found


def plan(model, budgets, faulty):
    """Sends each storage to the first device that has room for it."""
    left, places, found = dict(budgets), {}, {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        # Fault: a view is taken for a tensor of its own.
        key = id(tensor) if faulty else tensor.data_ptr() or id(tensor)
        if key not in places:
            places[key] = next((device for device, room in left.items() if room >= tensor.nbytes), "disk")
            left[places[key]] = left.get(places[key], 0) - tensor.nbytes
        found[name] = places[key]
    return found


def on_one_device(function, faulty):
    def aligned(*args, **kwargs):
        # Fault: without positional arguments, no accelerator is found.
        searched = () if faulty and not args else (args, kwargs)
        tensors = [each for each in tree_leaves(searched) if isinstance(each, torch.Tensor)]
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), "cpu")
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), (args, kwargs))
        return function(*args, **kwargs)

    aligned.is_aligned = True
    return aligned


def call_method(name, receiver, *args):
    return getattr(receiver, name)(*args)


def align(module, faulty):
    for node in module.graph.nodes:
        # Fault: method nodes are left as they are.
        if node.op == "call_method" and not faulty:
            node.op, node.target = "call_function", on_one_device(partial(call_method, node.target), faulty)
        elif node.op == "call_function" and not hasattr(node.target, "is_aligned"):
            node.target = on_one_device(node.target, faulty)
        # Fault: a graph can be aligned only once.
        elif node.op == "call_function" and faulty:
            raise ValueError(f"{node.name} is wrapped already")
    module.recompile()


def send_input(device, _module, args, kwargs):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), (args, kwargs))


class Aligner(Adapter):
    name = "aligner"
    claims = (
        *(
            "accepts-valid",
            "same-output.values",
            "same-state",
            "ties-hold.separate",
            "single-device-collapse.inferred",
        ),
        *("placement.parameters", "placement.execution", "placement.functions"),
        *("map-valid.covers", "map-valid.matches", "map-valid.ties", "map-valid.budgets"),
    )
    accepts = ("graph", "many-devices", "device-gap", "absent-key", *SHAPES)
    rejects = ("disk", "host-offload", "planned-map")
    faulty = False

    def infer_map(self, model):
        return infer_map(model, self.faulty)

    def plan(self, model, budgets, no_split, dtype):
        return plan(model, budgets, self.faulty)

    def dispatch(self, model, device_map, main, force, layout):
        for path, module in model.named_modules():
            while path and path not in device_map:
                path = path.rpartition(".")[0]
            device = torch.device(device_map.get(path, main))
            for tensor in own_tensors(module).values():
                tensor.data = tensor.data.to(device)
            module._forward_pre_hooks.clear()
            if own_tensors(module):
                module.register_forward_pre_hook(partial(send_input, device), with_kwargs=True)
            if isinstance(module, fx.GraphModule) and len(set(device_map.values())) > 1:
                align(module, self.faulty)
