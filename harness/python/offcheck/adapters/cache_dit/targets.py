"""Which modules cache-dit is asked to load and offload. It calls them targets."""

from collections.abc import Collection, Iterator

from torch import nn

from offcheck.adapters.trees import own_tensors
from offcheck.networks.modules import callees, program_of


def by_default(root: nn.Module) -> list[nn.Module]:
    """What it documents for a call that selects nothing: the leaves that have tensors, or else the root."""
    leaves = [each for each in root.modules() if own_tensors(each) and not list(each.children())]
    return leaves or ([root] if own_tensors(root) else [])


def covering(part: nn.Module, whole: Collection[str]) -> list[nn.Module]:
    """Targets for every tensor of a part. A module of a class in `whole` is one, with all below it."""

    def walk(module: nn.Module) -> Iterator[nn.Module]:
        if type(module).__name__ in whole:
            yield module
            return
        if own_tensors(module):
            yield module
        for child in module.children():
            yield from walk(child)

    return list(dict.fromkeys(walk(part)))


def is_among(names: Collection[str], name: str, module: nn.Module) -> bool:
    """A `module_filter`, once it has its `names`."""
    return name in names


def have_a_tie(targets: Collection[nn.Module]) -> bool:
    """Whether two of them have a tensor in common."""
    tensors = [tensor for target in targets for tensor in set(own_tensors(target).values())]
    return len(set(tensors)) < len(tensors)


def run_in_turn(model: nn.Module, targets: list[nn.Module]) -> bool:
    """Whether a forward calls each of them once, and in this order."""

    def calls(module: nn.Module) -> Iterator[nn.Module]:
        yield module
        for _, callee in callees(module, program_of(module).calls):
            yield from calls(callee)

    return [each for each in calls(model) if each in targets] == targets
