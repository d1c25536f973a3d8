"""A generated tree as the parts of a pipeline, which cache-dit takes in place of a module."""

from diffusers import DiffusionPipeline
from torch import nn

from offcheck.adapters.trees import all_tensors, own_tensors

_NAMES = ("transformer", "text_encoder", "vae")


class Pipeline(DiffusionPipeline):  # type: ignore[misc]
    """It is never called: the tree's own forward calls its components."""

    _optional_components = _NAMES[1:]

    def __init__(
        self, transformer: nn.Module, text_encoder: nn.Module | None = None, vae: nn.Module | None = None
    ) -> None:
        super().__init__()
        self.register_modules(transformer=transformer, text_encoder=text_encoder, vae=vae)


def components_of(part: nn.Module) -> dict[str, nn.Module]:
    """The part's children, if it is no more than a few separate models. Or else the part itself."""
    children = [child for child in part.children() if all_tensors(child)]
    tensors = all_tensors(*children)
    separate = len(set(tensors)) == len(tensors) and not own_tensors(part) and len(children) <= len(_NAMES)
    return dict(zip(_NAMES, children if separate else [part], strict=False))
