import json

import pytest
from offcheck.importing import BadInput
from offcheck.models import hub, loras, specimen
from offcheck.models.recipe import Recipe, Unbuildable


@pytest.mark.parametrize(
    ("source", "address"),
    [
        ("gpt2", ("gpt2", "", None)),
        ("org/name@v2", ("org/name", "", "v2")),
        ("org/name/unet", ("org/name", "unet", None)),
        ("org/name/a/b@refs/pr/3", ("org/name", "a/b", "refs/pr/3")),
        ("org/name@v2/unet", ("org/name", "unet", "v2")),
        ("./missing", None),
        ("org/config.json", None),
    ],
)
def test_a_hub_id_may_have_a_subfolder_and_a_revision(source, address):
    assert hub.address_of(source) == address


def test_an_outage_is_no_bad_input(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(Unbuildable, match="cannot be reached"):
        specimen.recipe_for("org/never-cached", "transformers", False, False)


def test_a_lora_is_tested_on_its_base_with_its_own_settings(tmp_path):
    settings = {"peft_type": "LORA", "r": 5, "target_modules": ["v_proj"], "layers_to_transform": [20]}
    (tmp_path / loras.CONFIG).write_text(json.dumps(settings))
    with pytest.raises(BadInput, match="which model it is for"):
        specimen.recipe_for(str(tmp_path), "transformers", False, False)
    (tmp_path / loras.CONFIG).write_text(json.dumps(settings | {"base_model_name_or_path": "type:llama"}))
    recipe = specimen.recipe_for(str(tmp_path), "transformers", False, False)
    model = specimen.specimen_of(recipe, f"{tmp_path}/copy", loads=False).model
    added = {name: value for name, value in model.named_parameters() if "lora_B" in name}
    assert len(added) == 3
    assert all("v_proj" in name and value.shape[1] == 5 and value.any() for name, value in added.items())


def test_a_quantized_checkpoint_is_quantized_again_once_it_is_shrunk(tmp_path):
    config = {
        "model_type": "llama",
        "quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    recipe = specimen.recipe_for(str(tmp_path), "transformers", False, False)
    opened = specimen.specimen_of(recipe, f"{tmp_path}/copy", loads=False)
    assert type(opened.plain(opened.dtype).model.layers[0].mlp.up_proj).__name__ == "Linear4bit"


def test_a_model_that_cannot_be_copied_is_built_again(tmp_path):
    lines = "import threading, torch\ndef net():\n    model = torch.nn.Linear(2, 2)\n"
    (tmp_path / "locked.py").write_text(lines + "    model.lock = threading.Lock()\n    return model\n")
    recipe = specimen.recipe_for(f"{tmp_path}/locked.py:net", "transformers", False, False)
    opened = specimen.specimen_of(recipe, f"{tmp_path}/copy", loads=False)
    plain = opened.plain(opened.dtype)
    assert plain is not opened.model
    assert plain.weight.equal(opened.model.weight)


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe("transformers", "LlamaForCausalLM", {}, {}, weights="folder"),
        Recipe("transformers", "LlamaForCausalLM", {}, {}, quantization={"quant_method": "torchao"}),
        Recipe(specimen.FUNCTION, "offcheck.models.sample:model", {}, {}),
    ],
)
def test_an_option_that_a_checkpoint_cannot_have_is_not_dropped(tmp_path, recipe):
    with pytest.raises(Unbuildable, match="the option quantization"):
        specimen.specimen_of(recipe, f"{tmp_path}/copy", True, {"quantization": "bnb-nf4"})
