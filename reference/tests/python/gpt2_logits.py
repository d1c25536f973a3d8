"""Save transformers' logits for the tokens in FOLDER/tokens.json, and print the checkpoint's path."""

import json
import sys
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file
from transformers import GPT2LMHeadModel

NAME = "openai-community/gpt2"

folder = Path(sys.argv[1])
tokens = torch.tensor([json.loads((folder / "tokens.json").read_text())])
with torch.no_grad():
    logits = GPT2LMHeadModel.from_pretrained(NAME).eval()(tokens).logits[0]
save_file({"logits": logits}, folder / "logits.safetensors")
print(hf_hub_download(NAME, "model.safetensors"))
