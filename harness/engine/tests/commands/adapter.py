"""A library of one function. With TOY_BUG set, it fails on any model that has a buffer."""

import os

from offcheck import Adapter, Refused


class Toy(Adapter):
    name = "toy"
    version = os.environ.get("TOY_VERSION", "1.0")
    claims = ("single-device-collapse.inferred", "accepts-valid", *os.environ.get("TOY_CLAIMS", "").split())

    def infer_map(self, model):
        if os.environ.get("TOY_BUG") and list(model.buffers()):
            raise Refused("wrong-shape")
        return {"": "cpu"}
