"""What the library asks of its user in several processes."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec

import torch.distributed as dist
from compressed_tensors import offload as ct
from compressed_tensors.offload.cache import OffloadCache
from torch import nn

from offcheck import promised
from offcheck.adapters.compressed_tensors import habits
from offcheck.adapters.compressed_tensors.stores import is_cached
from offcheck.adapters.trees import own_tensors, shared_modules, ties

_OPEN_FILES = "compressed_tensors.offload.cache.disk_utils"
_PARALLEL = "compressed_tensors.distributed"
HAS_PARALLEL = bool(find_spec(_PARALLEL)) and hasattr(import_module(_PARALLEL), "replace_module_parallel")


def writers(module: nn.Module, chosen: int) -> list[int]:
    """One rank writes what all of them share. Each writes what it has for itself, and they take turns."""
    is_shared = is_cached(module) and str(ct.get_offloaded_device(module)) in ("cpu", "disk")
    # Loaded tensors and open files are documented as a rank's own.
    open_files = getattr(sys.modules.get(_OPEN_FILES), "_open_files", None)
    is_kept = OffloadCache.offloading_disabled or getattr(open_files, "depth", 0)
    everyone = list(range(dist.get_world_size()))
    return [everyone[chosen]] if is_shared and not is_kept else everyone


def can_replace_in_parallel(model: nn.Module, owner: nn.Module) -> bool:
    """Each module is sent on alone, so no tie would last. Its buffers are documented to become parameters."""
    with ct.disable_onloading():
        return not (ties(model) or shared_modules(model) or owner._buffers)


def replace_in_parallel(model: nn.Module, owner: nn.Module, name: str, new: nn.Parameter) -> None:
    """As a compressor does: the ranks share all the modules out, of which this changes one."""
    with ct.disable_onloading():
        modules = [each for each in model.modules() if own_tensors(each) and not each._buffers]
        old = habits.file_of(own_tensors(owner)[name])

    def change(module: nn.Module) -> None:
        if module is owner:
            # A rank that does not own the module goes through this with placeholders.
            value = nn.Parameter(new.to("meta"), new.requires_grad) if getattr(module, name).is_meta else new
            delattr(module, name)
            setattr(module, name, value)

    import_module(_PARALLEL).replace_module_parallel(modules, change)
    if habits.CHECKED and old:
        promised(
            not os.path.lexists(old),
            "replace_module_parallel",
            "delete the file of a tensor that is replaced",
        )
