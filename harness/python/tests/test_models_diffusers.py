"""Small forms of diffusers' models and pipelines, and the ways in which they are offloaded."""

import json

import pytest
import torch
from offcheck.adapters.diffusers.real import WAYS
from offcheck.importing import BadInput
from offcheck.models.diffusers import build, owns, recipe, types
from offcheck.models.recipe import Unbuildable, make_inputs
from offcheck.models.steps import arguments, root_of, tensors_in


def small(source):
    found = recipe(str(source), full_size=False, retie=False)
    # As a case file would hand them back.
    config, inputs = json.loads(json.dumps([found.config, found.inputs]))
    return lambda: build(found.architecture, config), inputs


def output(model, inputs):
    torch.manual_seed(1)
    with torch.no_grad():
        return next(tensors_in(model(**make_inputs(inputs))))[1]


def written(folder, name, config):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize(
    "name",
    [
        *("UNet2DModel", "UNet2DConditionModel", "AutoencoderKL", "DiTTransformer2DModel"),
        *("SD3Transformer2DModel", "FluxTransformer2DModel", "PixArtTransformer2DModel"),
        *("WanTransformer3DModel", "DDPMPipeline", "FluxPipeline"),
    ],
)
def test_a_type_is_small_deep_and_the_same_each_time(name):
    assert name in types()
    make, inputs = small(f"type:{name.lower()}")
    model = make()
    assert sum(each.numel() for each in root_of(model).parameters()) < 1_000_000
    assert any(isinstance(each, torch.nn.ModuleList) and len(each) >= 3 for each in root_of(model).modules())
    first = output(model, inputs)
    assert first.std() > 0
    assert torch.equal(first, output(make(), inputs))


def test_each_text_encoder_has_its_own_weights_and_bears_on_the_image():
    make, inputs = small("type:StableDiffusionXLPipeline")
    pipeline = make()
    first, second = (each.get_input_embeddings() for each in (pipeline.text_encoder, pipeline.text_encoder_2))
    assert not torch.equal(first.weight, second.weight)
    before = output(pipeline, inputs)
    first.weight.data.neg_()
    assert not torch.equal(before, output(pipeline, inputs))


def test_a_saved_pipeline_is_a_source(tmp_path):
    make, inputs = small("type:StableDiffusionPipeline")
    pipeline = make()
    pipeline.save_pretrained(tmp_path)
    assert torch.equal(output(pipeline, inputs), output(type(pipeline).from_pretrained(tmp_path), inputs))
    assert owns(str(tmp_path))
    make, _ = small(tmp_path / "model_index.json")
    assert type(make().text_encoder).__name__ == "CLIPTextModel"
    whole = recipe(str(tmp_path), full_size=True, retie=False)
    assert (whole.weights, whole.config, whole.inputs["num_inference_steps"]) == (str(tmp_path), {}, 2)


def test_a_configuration_keeps_its_features_and_gives_its_sizes(tmp_path):
    config = {"_class_name": "FluxTransformer2DModel", "guidance_embeds": True, "joint_attention_dim": 1000}
    source = written(tmp_path, "config.json", config | {"a_setting_since_removed": 1})
    shrunk, whole = (recipe(source, full_size, retie=False) for full_size in (False, True))
    assert shrunk.config["guidance_embeds"]
    assert "guidance" in shrunk.inputs
    assert [each.inputs["encoder_hidden_states"]["randn"][-1] for each in (shrunk, whole)] == [32, 1000]


def test_bad_sources_are_explained(tmp_path):
    for source, full_size, message in [
        ("type:UNet2DModle", False, "did you mean UNet2DModel"),
        ("type:UNet2DModel", True, "has no weights"),
        ("type:AmusedPipeline", False, "give a hub id or a folder"),
        (str(tmp_path / "missing"), False, "no file or folder"),
        (str(tmp_path), False, "no model_index.json"),
    ]:
        assert not owns(source)
        with pytest.raises(BadInput, match=message):
            recipe(source, full_size, retie=False)
    assert not owns(written(tmp_path, "config.json", {"model_type": "llama"}))


@pytest.mark.parametrize("full_size", [False, True])
@pytest.mark.parametrize(
    "index",
    [{"_class_name": ["mine", "MyPipeline"]}, {"_class_name": "DDPMPipeline", "unet": ["mine", "MyUNet"]}],
)
def test_custom_code_is_refused(tmp_path, index, full_size):
    with pytest.raises(Unbuildable, match="its own code"):
        recipe(written(tmp_path, "model_index.json", index), full_size, retie=False)


def test_a_quantized_model_is_refused(tmp_path):
    config = {"_class_name": "FluxTransformer2DModel", "quantization_config": {"quant_method": "torchao"}}
    with pytest.raises(Unbuildable, match="quantized with torchao"):
        recipe(written(tmp_path, "config.json", config), full_size=False, retie=False)


@pytest.mark.parametrize("name", ["pipeline", "Trainer", "utils", "os"])
def test_a_case_can_name_only_models(name):
    with pytest.raises(ValueError, match="is no model"):
        build("DDPMPipeline", {"unet": {name: {}}})


@pytest.mark.parametrize(
    ("name", "retie", "reason"),
    [("UNet2DModel", True, "no ties to change"), ("MultiControlNetModel", False, "no small form builds")],
)
def test_a_skip_has_its_reason(name, retie, reason):
    with pytest.raises(Unbuildable, match=f"^{reason}"):
        recipe(f"type:{name}", False, retie)


@pytest.mark.parametrize(
    ("name", "offered"),
    [
        ("FluxTransformer2DModel", "group-leaf group-block sequential-alone from-pretrained auto"),
        ("DiTTransformer2DModel", "sequential-alone"),
        ("DDPMPipeline", "group-leaf group-block model sequential resident"),
        ("DiTPipeline", "model sequential resident"),
    ],
)
def test_only_ways_that_diffusers_offers_apply(name, offered):
    model = small(f"type:{name}")[0]()
    assert [way.name for way in WAYS if way.applies(model)] == offered.split()


@pytest.mark.parametrize("name", ["group-leaf", "group-block", "from-pretrained", "auto"])
def test_a_way_reaches_the_disk_and_keeps_the_output(tmp_path, name):
    way = next(way for way in WAYS if way.name == name)
    make, inputs = small("type:FluxTransformer2DModel")
    model = make()
    expected = output(model, inputs)
    model.save_pretrained(tmp_path / "saved")
    offered = {
        **{"model": model, "cls": type(model), "checkpoint": str(tmp_path / "saved"), "dtype": torch.float32},
        **{"device": "cpu", "to": "disk", "folder": str(tmp_path / "disk"), "budgets": {"cpu": 400_000}},
        "options": {},
        "device_map": {name: "disk" if "blocks" in name else "cpu" for name, _ in model.named_children()},
    }
    torch.testing.assert_close(output(way.place(**arguments(way.place, offered)), inputs), expected)
    assert any((tmp_path / "disk").iterdir())
