"""Read the shards in FOLDER, print each tensor, and save them all as FOLDER/python.safetensors."""

import json
import sys
from pathlib import Path

from safetensors.torch import load_file, save_file

folder = Path(sys.argv[1])
files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
tensors = {name: load_file(folder / file)[name] for name, file in sorted(files.items())}
for name, tensor in tensors.items():
    print(name, tensor.dtype, tensor.float().tolist())
save_file(tensors, folder / "python.safetensors")
