"""The reference library alone, which measures itself in its `bench` example."""

import sys

from speed.measure import Meter, output_of

_DOWNLOAD = """
from huggingface_hub import hf_hub_download
print(hf_hub_download("openai-community/gpt2", "model.safetensors"))
"""


def bench(_: Meter) -> None:
    checkpoint = output_of(sys.executable, "-c", _DOWNLOAD).strip()
    example = ("--package", "offcheck-reference", "--example", "bench")
    print(
        output_of("cargo", "run", "--quiet", "--profile=dist", "--locked", *example, "--", checkpoint), end=""
    )
