"""The layers that need only torch. Each is given the model's first layer, whose weight some share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

WIDTH = 16
Layer = Callable[[nn.Linear], nn.Module]


def plain(stem: nn.Linear) -> nn.Linear:
    return nn.Linear(WIDTH, WIDTH)


def with_weight(weight: nn.Parameter) -> nn.Module:
    layer = nn.Linear(WIDTH, WIDTH)
    layer.weight = weight
    return layer


def marked(layer: Layer, *attributes: str) -> Layer:
    def make(stem: nn.Linear) -> nn.Module:
        made = layer(stem)
        for parameter in made.parameters():
            vars(parameter).update(dict.fromkeys(attributes, True))
        return made

    return make


class Scaled(Tensor):
    """Integers with a scale for each row, in a wrapper that has no storage of its own."""

    integers: Tensor
    scale: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, integers: Tensor, scale: Tensor) -> "Scaled":
        made = Tensor._make_wrapper_subclass(cls, integers.shape, dtype=scale.dtype, device=integers.device)
        made.integers, made.scale = integers, scale
        return made

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Scaled({self.shape})"

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["integers", "scale"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: None, size: Any, stride: Any) -> "Scaled":
        return Scaled(inner["integers"], inner["scale"])

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        aten, kwargs = torch.ops.aten, kwargs or {}
        name = func.overloadpacket
        if name in (aten.detach, aten.alias, aten.clone, aten._to_copy, aten.empty_like, aten._pin_memory):
            same_dtype = {key: value for key, value in kwargs.items() if key != "dtype"}
            made = Scaled(func(args[0].integers, **same_dtype), func(args[0].scale, **kwargs))
            return return_and_correct_aliasing(func, args, kwargs, made)  # type: ignore[no-untyped-call]
        if name is aten.is_pinned:
            return args[0].integers.is_pinned()
        if name is aten.copy_ and all(isinstance(each, Scaled) for each in args[:2]):
            args[0].integers.copy_(args[1].integers)
            args[0].scale.copy_(args[1].scale)
            return args[0]
        if func._schema.is_mutable:
            raise NotImplementedError(f"{func} cannot write to a Scaled")
        return func(*tree_map_only(Scaled, lambda each: each.integers * each.scale, args), **kwargs)


def wrapper_subclass(stem: nn.Linear) -> nn.Module:
    weight = Scaled(torch.randint(-9, 9, (WIDTH, WIDTH), dtype=torch.int8), torch.rand(WIDTH, 1) / 20)
    return with_weight(nn.Parameter(weight, requires_grad=False))


class OwnParameter(nn.Parameter):
    pass


def parameter_subclass(stem: nn.Linear) -> nn.Module:
    return with_weight(OwnParameter(torch.randn(WIDTH, WIDTH) / 4))


class Shifted(nn.Linear):
    """Its shift is neither a parameter nor a buffer."""

    def __init__(self, stem: nn.Linear) -> None:
        super().__init__(WIDTH, WIDTH)
        # Not drawn, since no checkpoint would bring it back.
        self.shift = torch.linspace(-1, 1, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + self.shift.to(x.device)


class ExtraTensor(Shifted):
    def get_extra_state(self) -> Any:
        return self.shift

    def set_extra_state(self, state: Any) -> None:
        self.shift = state


class ExtraState(Shifted):
    def get_extra_state(self) -> Any:
        return {"shift": self.shift.tolist()}

    def set_extra_state(self, state: Any) -> None:
        self.shift = torch.tensor(state["shift"])


class Gain(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.rand(WIDTH))

    def forward(self, weight: Tensor) -> Tensor:
        return weight * self.gain


def parametrized(stem: nn.Linear) -> nn.Module:
    return parametrize.register_parametrization(plain(stem), "weight", Gain())


def weight_norm(stem: nn.Linear) -> nn.Module:
    return parametrizations.weight_norm(plain(stem))  # type: ignore[no-any-return]


class Listed(nn.Module):
    def __init__(self, stem: nn.Linear) -> None:
        super().__init__()
        self.held = nn.ParameterList([torch.randn(WIDTH), torch.randn(WIDTH)])

    def forward(self, x: Tensor) -> Tensor:
        return x * self.held[0] + self.held[1]  # type: ignore[no-any-return]


class Keyed(nn.Module):
    def __init__(self, stem: nn.Linear) -> None:
        super().__init__()
        self.held = nn.ParameterDict({"gain": torch.randn(WIDTH), "shift": torch.randn(WIDTH)})

    def forward(self, x: Tensor) -> Tensor:
        return x * self.held["gain"] + self.held["shift"]  # type: ignore[no-any-return]


def sliced_views(stem: nn.Linear) -> nn.Module:
    layer, fused = plain(stem), torch.randn(WIDTH + 1, WIDTH) / 4
    layer.weight, layer.bias = nn.Parameter(fused[:WIDTH]), nn.Parameter(fused[WIDTH])
    return layer


class AnyStrides(nn.Linear):
    """A store need not keep a weight's strides, and they decide the order in which a product is summed."""

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight.contiguous(), self.bias)


def transposed_view(stem: nn.Linear) -> nn.Module:
    layer = AnyStrides(WIDTH, WIDTH)
    layer.weight = nn.Parameter(stem.weight.detach().t())
    return layer


def row_view(stem: nn.Linear) -> nn.Module:
    layer = plain(stem)
    layer.bias = nn.Parameter(stem.weight.detach()[1])
    return layer


def tie(stem: nn.Linear) -> nn.Module:
    return with_weight(stem.weight)  # type: ignore[arg-type]


class Hollow(nn.Module):
    def __init__(self, stem: nn.Linear) -> None:
        super().__init__()
        self.unused, self.called, self.linear = nn.ModuleList(), nn.Sequential(), plain(stem)
        self.register_module("absent", None)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(self.called(x))  # type: ignore[no-any-return]
