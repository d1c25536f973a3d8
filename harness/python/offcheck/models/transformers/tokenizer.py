"""A tokenizer for a shrunk model, whose vocabulary is too small for the real one."""

import string
from typing import Any

from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

_CHAT = (
    "{% for message in messages %}{{ message['role'] }}: {{ message['content'] }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
_SPECIAL = ("pad", "bos", "eos", "unk")


def write_tokenizer(config: Any, folder: str) -> None:
    """It has a token for each character that there is room for, and the special ids of the configuration."""
    text = config.get_text_config()
    if (size := getattr(text, "vocab_size", None) or 0) <= len(_SPECIAL):
        return
    tokens: dict[int, str] = {}
    special = {}
    for name in _SPECIAL:
        given = getattr(text, f"{name}_token_id", None)
        index = given[0] if isinstance(given, list) and given else given
        if not (isinstance(index, int) and 0 <= index < size):
            index = next(it for it in range(size) if it not in tokens)
        special[f"{name}_token"] = tokens.setdefault(index, f"<{name}>")
    characters = iter(" " + string.ascii_letters + string.digits + string.punctuation + "\n\t")
    vocabulary = {tokens.get(index) or next(characters, f"<{index}>"): index for index in range(size)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token=special["unk_token"]))
    tokenizer.decoder = decoders.Fuse()
    settings = {"chat_template": _CHAT, "model_input_names": ["input_ids", "attention_mask"], **special}
    if longest := getattr(text, "max_position_embeddings", None):
        settings["model_max_length"] = longest
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **settings).save_pretrained(folder)
