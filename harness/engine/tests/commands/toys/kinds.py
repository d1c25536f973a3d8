"""A correct offloader that runs on the CPU, and mutants of it. Each is a way, so one worker has all."""

import torch
from offcheck import Adapter, Generated, Step, Way
from offcheck.models.steps import state_of, unchanged
from torch import nn


class Sound:
    def __init__(self, model):
        self.model, kept = model, {}
        owners = [(each._parameters, name) for each in self.modules() for name, _ in self.own(each)]
        self.slots = [
            (slots, name, self.keep(slots[name], kept), self.meta(slots[name])) for slots, name in owners
        ]
        self.handles = [model.register_forward_pre_hook(self.load), model.register_forward_hook(self.unload)]
        self.unload()

    def modules(self):
        return self.model.modules()

    def own(self, module):
        return module.named_parameters(recurse=False)

    def keep(self, parameter, kept):
        return parameter

    def meta(self, parameter):
        return nn.Parameter(torch.empty(parameter.shape, dtype=parameter.dtype, device="meta"), False)

    def load(self, *_):
        for slots, name, value, _ in self.slots:
            slots[name] = value

    def unload(self, *_):
        for slots, name, _, placeholder in self.slots:
            slots[name] = placeholder

    def state(self):
        return self.model.state_dict()


class MakesPlainParameters(Sound):
    def keep(self, parameter, kept):
        return nn.Parameter(parameter.data, parameter.requires_grad)


class RoundsInnerTensors(Sound):
    def keep(self, parameter, kept):
        for name in parameter.__tensor_flatten__()[0] if hasattr(parameter, "__tensor_flatten__") else ():
            inner = getattr(parameter, name)
            setattr(parameter, name, inner.bfloat16().to(inner.dtype))
        return parameter


class KeepsOnlyData(Sound):
    def keep(self, parameter, kept):
        parameter.to("meta")
        return type(parameter)(parameter.data, requires_grad=False)


class FreesEveryTensor(Sound):
    def unload(self, *_):
        super().unload()
        for each in self.modules():
            vars(each).update({key: it.to("meta") for key, it in vars(each).items() if torch.is_tensor(it)})


class ReadsOnlyParameters(Sound):
    def state(self):
        return dict(self.model.named_parameters())


class LoadsOnlyWeightsAndBiases(Sound):
    def load(self, *_):
        for slots, name, value, placeholder in self.slots:
            slots[name] = value if name in ("weight", "bias") else placeholder


class CopiesEachName(Sound):
    def keep(self, parameter, kept):
        return nn.Parameter(parameter.clone())


class TakesAnAddressForATie(Sound):
    def keep(self, parameter, kept):
        return kept.setdefault(parameter.data_ptr(), parameter)


class RefusesWhatIsNoModule(Sound):
    def own(self, module):
        if not all(isinstance(child, nn.Module) for child in module._modules.values()):
            raise ValueError("a child is no module")
        return super().own(module)


class TurnsTheCompilerOff(Sound):
    def __init__(self, model):
        super().__init__(model)
        torch._dynamo.config.disable = True


def read_state(model):
    model.offloader.load()
    state = model.offloader.state()
    model.offloader.unload()
    return state


def remove(model):
    model.offloader.load()
    for handle in model.offloader.handles:
        handle.remove()


def way(cls):
    def place(model):
        model.offloader = cls(model)
        return model

    return Way(cls.__name__, place, (Step(read_state, state_of), Step(remove, unchanged)))


class Kinds(Adapter):
    claims = ("same-output", "same-state", "accepts-valid", "round-trip.state", "clean-removal")
    generated_models = Generated(ways=tuple(map(way, [Sound, *Sound.__subclasses__()])))

    def reset(self):
        torch._dynamo.config.disable = False

    def infer_map(self, model):
        return {"": "cpu"}
