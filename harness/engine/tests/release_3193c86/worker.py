"""A user's own worker of protocol 1, without torch. With FROZEN_BUG set, offloading loses the values."""

import json
import os
import sys

DECLARATION = {
    "protocol": 1,
    "name": "frozen-worker",
    "version": "1",
    "operations": ["build", "offload", "remove"],
    "rejects": ["disk", "two-models"],
    "claims": ["same-state", "stays-meta.parameters", "accepts-valid"],
}


def describe(tree, index, prefix, offloaded):
    module = tree["modules"][index]
    for slot in module["slots"]:
        if slot["tensor"] is not None:
            tensor, away = tree["tensors"][slot["tensor"]], offloaded and slot["role"] == "parameter"
            seen = {
                "role": slot["role"],
                "device": None if away else "cpu",
                "dtype": tensor["value"]["dtype"],
                "shape": tensor["value"]["shape"],
                "requires_grad": tensor["requires_grad"],
                "rest": "cpu" if away else "resident",
                "value": None if away and os.environ.get("FROZEN_BUG") else tensor["value"],
            }
            yield prefix + slot["name"], seen
    for child in module["children"]:
        if child["module"] is not None:
            yield from describe(tree, child["module"], f"{prefix}{child['name']}.", offloaded)


for line in sys.stdin:
    ((request, fields),) = json.loads(line).items()
    if request == "act":
        action = fields["action"]
        offloaded = {"build": False, "offload": True, "remove": False}[action["op"]]
        if action["op"] == "build":
            tree = action["tree"]
        reply = {"acted": {"status": {"is": "done"}}}
    elif request == "look":
        reply = {"looked": [{"tensors": dict(describe(tree, 0, "", offloaded))}]}
    else:
        reply = {"hello": {"hello": DECLARATION}, "begin": {"ready": {}}, "end": {"ended": {}}}[request]
    print(json.dumps(reply), flush=True)
