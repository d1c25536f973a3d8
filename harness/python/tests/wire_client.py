"""A worker process, and the protocol's messages, as the tests write them."""

import json
import os
import struct
import subprocess
import sys
import tempfile

FORMATS = {"f32": "f", "f16": "e", "f64": "d", "int64": "q", "int8": "b"}
X = [0, 1, 2, 3, 4, 5, 6, 12]


def value(numbers, shape=None, dtype="f32"):
    data = struct.pack(f"<{len(numbers)}{FORMATS[dtype]}", *numbers)
    return {"dtype": dtype, "shape": [len(numbers)] if shape is None else shape, "bytes": data.hex()}


def numbers(value):
    return [
        each for (each,) in struct.iter_unpack(f"<{FORMATS[value['dtype']]}", bytes.fromhex(value["bytes"]))
    ]


def tensor(value, **flags):
    return {
        "value": value,
        "requires_grad": False,
        "contiguous": True,
        "packed": False,
        "meta": False,
        **flags,
    }


def module(kind, slots=None, children=None, cls="Block", **program):
    """`slots` maps names to a tensor, or to (tensor, role, folded). An object used twice is shared."""
    return {"kind": kind, "class": cls, "slots": slots or {}, "children": children or {}, "program": program}


def block(children, slots=None, **program):
    return module("block", slots, children, **program)


def scaling(factor, **flags):
    """A weight that multiplies each feature by `factor`."""
    return tensor(
        value([factor * (row == column) for row in range(8) for column in range(8)], [8, 8]), **flags
    )


def linear(weight, slots=None, **program):
    return module("linear", {"weight": weight, "bias": None, **(slots or {})}, **program)


def times(factor, plus=0):
    return [(factor * x + plus) % 13 for x in X]


def tree(root):
    """Flattens nested modules into the protocol's `Tree`. Ids count up in declaration order."""
    modules, tensors, indices = [], [], {}

    def slot(name, entry):
        spec, role, folded = entry if isinstance(entry, tuple) else (entry, "parameter", False)
        if spec is not None and id(spec) not in indices:
            indices[id(spec)] = len(tensors)
            tensors.append(spec)
        return {"name": name, "role": role, "tensor": indices.get(id(spec)), "folded": folded}

    def visit(node):
        if node is not None and id(node) not in indices:
            indices[id(node)] = len(modules)
            defaults = dict(
                calls=None, reads=[], residual=False, join="positional", io="tensor", keyword=False
            )
            flat = {**node, "id": len(modules), "program": defaults | node["program"]}
            modules.append(flat)
            flat["slots"] = [slot(name, entry) for name, entry in node["slots"].items()]
            flat["children"] = [
                {"name": name, "module": visit(each)} for name, each in node["children"].items()
            ]
        return indices.get(id(node))

    visit(root)
    return {"modules": modules, "tensors": tensors}


def layout(folder, buffers=False, preload=()):
    return {"buffers": buffers, "preload": list(preload), "folder": tempfile.mkdtemp(dir=folder)}


class Worker:
    def __init__(self, adapter, devices="sim", protocol=1, env=None):
        command = [sys.executable, "-m", "offcheck.worker", str(adapter)]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | (env or {})
        )
        self.chosen = {}
        self.greeting = self.ask("hello", protocol=protocol, devices=devices)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.unread, _ = self.process.communicate(timeout=60)

    def ask(self, request, **fields):
        self.process.stdin.write(json.dumps({request: fields}).encode() + b"\n")
        self.process.stdin.flush()
        return json.loads(self.process.stdout.readline())

    def choose(self, **options):
        """Sets the options of the next action."""
        self.chosen = options

    def send(self, op, model=0, fault=None, **fields):
        options, self.chosen = self.chosen, {}
        return self.ask("act", model=model, action={"op": op, **fields}, fault=fault, options=options)

    def act(self, op, **fields):
        reply = self.send(op, **fields)
        assert "acted" in reply and not {"unpromised", "unusual"} & reply["acted"].keys(), reply
        return reply["acted"]

    def unpromised(self, op, **fields):
        """A step that is taken although the library does not promise some of its clauses."""
        reply = self.send(op, **fields)
        marks = reply.get("acted", {}).get("unpromised")
        assert marks, reply
        clauses = sorted({clause for mark in marks for clause in mark["clauses"]})
        reason = "; ".join(mark["reason"] for mark in marks)
        return {"reason": reason, "clauses": clauses, "outcome": reply["acted"]}

    def do(self, op, **fields):
        outcome = self.act(op, **fields)
        assert outcome["status"] == {"is": "done"}, outcome["status"]
        return outcome

    def start(self, root, device="cpu", reuse="never"):
        assert "hello" in self.greeting, self.greeting
        assert self.ask("begin", reuse=reuse) == {"ready": {}}
        return self.do("build", tree=tree(root), device=device)

    def forward(self, device="cpu", **fields):
        return self.act("forward", input=value(X, [1, 8]), device=device, **fields)

    def unpromised_forward(self):
        return self.unpromised("forward", input=value(X, [1, 8]), device="cpu")

    def output(self, **fields):
        outcome = self.forward(**fields)
        assert outcome["status"] == {"is": "done"}, outcome["status"]
        return numbers(outcome["answer"]["output"]["value"])

    def look(self, model=0, values=True):
        reply = self.ask("look", values=values)
        assert "looked" in reply, reply
        return reply["looked"][model]

    def places(self):
        return {name: (seen["device"], seen["rest"]) for name, seen in self.look()["tensors"].items()}
