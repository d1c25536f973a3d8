"""Private stand-ins for the caches that a program writes to without meaning to."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

_VARIABLES = (
    *("XDG_CACHE_HOME", "TMPDIR", "MPLCONFIGDIR", "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR", "WANDB_DIR"),
    *("TORCHINDUCTOR_CACHE_DIR", "HYPOTHESIS_STORAGE_DIRECTORY"),
    *("HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "HF_XET_CACHE", "HF_ASSETS_CACHE"),
)
_PACKAGES = ("huggingface_hub", "transformers", "diffusers")


class Caches:
    """They are below `folder`, which is made anew for each run. What the first run downloads is kept."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        # That is where the user's token is.
        home = os.environ.setdefault("HF_HOME", os.path.join(cache, "huggingface"))
        self._hub = Path(os.environ.get("HF_HUB_CACHE") or os.path.join(home, "hub")).expanduser()
        self._users_hub = str(self._hub)

    def renew(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        for name in _VARIABLES:
            (self._folder / name).mkdir(parents=True)
        if self._hub.is_dir():
            ignored = shutil.ignore_patterns(".locks", "*.incomplete")
            shutil.copytree(
                self._hub, self._folder / "HF_HUB_CACHE", True, ignored, _link, dirs_exist_ok=True
            )

    def keep_downloads(self, place: str) -> None:
        self._hub = Path(shutil.move(self._folder / "HF_HUB_CACHE", place))

    def use(self) -> None:
        """Points this process at them. Libraries read the variables as they are imported."""
        paths = {name: str(self._folder / name) for name in _VARIABLES}
        os.environ.update(paths, COVERAGE_FILE=str(self._folder / "coverage"), PYTHONDONTWRITEBYTECODE="1")
        tempfile.tempdir, sys.dont_write_bytecode = paths["TMPDIR"], True
        for name, module in list(sys.modules.items()):
            for key, value in list(vars(module).items()) if name.startswith(_PACKAGES) else ():
                if key in paths or (isinstance(value, str) and value == self._users_hub):
                    setattr(module, key, paths.get(key, paths["HF_HUB_CACHE"]))


def _link(source: str, target: str) -> None:
    """A revision's name is written again at each look-up. All else is only read."""
    (shutil.copyfile if "refs" in Path(source).parts else os.symlink)(source, target)
