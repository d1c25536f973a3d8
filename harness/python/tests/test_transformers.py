"""The transformers adapter's `stored`, on real architectures and simulated devices."""

import os

import pytest
import torch
from offcheck import Declined, simcuda
from offcheck.worker import startup

SMALL = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}


def test_loading_is_left_on_its_threads():
    simcuda.install(2)
    import offcheck.adapters.transformers  # noqa: F401

    assert "HF_DEACTIVATE_ASYNC_LOAD" not in {**os.environ, **startup._ENVIRONMENT, **startup._UNLESS_SET}


# Mixtral's experts are fused as they load, so they rest in other files than the checkpoint's.
@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_stored_finds_what_from_pretrained_has_offloaded(tmp_path, model_type, dtype):
    simcuda.install(2)
    from offcheck.adapters.transformers import Transformers  # only after the devices exist
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(model_type, tie_word_embeddings=True, **SMALL, **HEADS)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    places = {"model.layers.0": "cpu", "model.norm": 0, "model.rotary_emb": 0}
    places |= dict.fromkeys(["model.layers.1", "model.embed_tokens", "lm_head"], "disk")
    plain = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype)
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=dtype, device_map=places, offload_folder=tmp_path / "offload"
    )
    for name, expected in plain.state_dict().items():
        place = next(place for key, place in places.items() if name.startswith(key))
        stored = Transformers().stored(model, name)
        assert (stored.tier if stored else 0) == place, name
        value = stored.read() if stored else model.get_parameter(name)
        torch.testing.assert_close(value.cpu(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("model_type", "converted"), [("llama", False), ("mixtral", True)])
def test_asking_for_an_offload_folder_is_declined_only_for_converted_weights(tmp_path, model_type, converted):
    simcuda.install(2)
    from offcheck.adapters.transformers.real import load
    from transformers import AutoConfig, AutoModelForCausalLM

    class Asking(AutoModelForCausalLM):
        @classmethod
        def from_pretrained(cls, *_, **__):
            raise ValueError("Please provide an `offload_folder`")

    AutoConfig.for_model(model_type, **SMALL, **HEADS).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(Declined if converted else ValueError):
        load(Asking, str(tmp_path), {"offload_folder": None})
