"""Shrinking the architectures of transformers."""

import json
import shutil
import socket
from types import SimpleNamespace

import pytest
import torch
from offcheck.importing import BadInput
from offcheck.models.recipe import Unbuildable, make_inputs
from offcheck.models.specimen import specimen_of
from offcheck.models.steps import not_restored, save_pretrained

transformers = pytest.importorskip("transformers")

from offcheck.models.transformers import build, can_decode, decode, generate, recipe, types  # noqa: E402
from offcheck.models.transformers.inputs import inputs_for  # noqa: E402
from offcheck.models.transformers.layers import fewer_layers  # noqa: E402


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    attempts = []

    def refuse(*arguments, **options):
        attempts.append(arguments)
        raise OSError("no network in tests")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    with torch.no_grad():
        yield
    assert attempts == []


def small(source, retie=False):
    """The model and its inputs, as a case file would give them back."""
    found = recipe(str(source), full_size=False, retie=retie)
    config, inputs = json.loads(json.dumps([found.config, found.inputs], allow_nan=False))
    return build(found.architecture, config), make_inputs(inputs)


def called(model, inputs):
    names = set()
    for name, module in model.named_modules():
        module.register_forward_hook(lambda *_, name=name: names.add(name))
    model(**inputs)
    return names


def test_types_are_sorted_and_include_those_with_no_base_model():
    assert types() == sorted(set(types()))
    assert {"llama", "whisper", "encoder-decoder"} <= set(types())


def test_a_recipe_holds_only_what_differs_and_builds_the_same_model_each_time():
    found = recipe("type:llama", full_size=False, retie=False)
    defaults = transformers.LlamaConfig().to_dict()
    assert (found.architecture, found.weights) == ("LlamaForCausalLM", None)
    assert len(found.config) < 8
    assert all(defaults[name] != value for name, value in found.config.items())
    first, second = (build(found.architecture, found.config) for _ in range(2))
    assert first.num_parameters() < 50_000
    assert not first.training
    for name, tensor in first.state_dict().items():
        assert torch.equal(tensor, second.state_dict()[name])
        assert tensor.unique().numel() > 1, name


@pytest.mark.parametrize("name", ["LlamaConfig", "pipeline", "NoSuchModel"])
def test_only_a_model_class_is_built(name):
    with pytest.raises(ValueError, match="no model class"):
        build(name, {})


@pytest.mark.parametrize("name", ["llama", "mamba", "whisper"])
def test_decoding_from_the_cache_agrees_with_a_whole_forward(name):
    model, inputs = small(f"type:{name}")
    assert can_decode(model)
    key = "decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"
    longer = inputs | {key: torch.cat([inputs[key], inputs[key][:, -1:]], dim=1)}
    torch.testing.assert_close(decode(model, inputs), model(**longer).logits[:, -1:], atol=1e-4, rtol=1e-4)
    assert len(generate(model, inputs, {})["logits"]) == 3


def test_an_image_reaches_the_vision_tower():
    assert "model.vision_model.encoder.layers.0" in called(*small("type:idefics3"))


def test_finding_inputs_for_a_model_leaves_it_as_it_was():
    model, _ = small("type:rwkv")  # Its first forward rescales its weights.
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    (inputs,) = inputs_for(model)
    assert all(torch.equal(before[name], tensor) for name, tensor in model.state_dict().items())
    assert model(**make_inputs(inputs)).logits.isfinite().all()


def test_a_type_that_borrows_its_classes_keeps_its_own_name(tmp_path):
    model, _ = small("type:param2moe")
    assert (type(model).__name__, model.config.model_type) == ("Glm4MoeForCausalLM", "param2moe")
    model.save_pretrained(tmp_path)
    assert not type(model).from_pretrained(tmp_path, output_loading_info=True)[1]["missing_keys"]


def test_features_of_released_checkpoints_are_on():
    model, inputs = small("type:deberta-v2")
    assert not can_decode(model)
    assert model.config.relative_attention
    assert "deberta.encoder.conv" in called(model, inputs)


def test_a_period_shrinks_with_the_depth():
    config = small("type:rwkv")[0].config
    assert 0 < config.rescale_every < config.num_hidden_layers


def test_each_kind_of_layer_is_kept_and_renumbered():
    kinds = ["full" if layer % 6 == 5 else "sliding" for layer in range(24)]
    fields = {"num_hidden_layers": 24, "layer_types": kinds, "moe_layers": [9, 20]}
    fewer, _ = fewer_layers(fields | {"per_layer_config": {"05": {"head_dim": 8}}}, 3)
    assert fewer == {
        "num_hidden_layers": 3,
        "layer_types": ["sliding", "full", "sliding"],
        "moe_layers": [2],
        "per_layer_config": {"1": {"head_dim": 8}},
    }


@pytest.mark.parametrize(("name", "tied"), [("llama", False), ("gpt2", True)])
def test_retie_flips_the_tie(name, tied):
    for retie in (False, True):
        model, _ = small(f"type:{name}", retie)
        assert (model.lm_head.weight is model.get_input_embeddings().weight) == (tied != retie)


def test_retie_is_refused_where_nothing_can_be_tied():
    with pytest.raises(Unbuildable, match="changes no tie"):
        small("type:vit", retie=True)


def test_a_config_keeps_its_class_and_its_own_features(tmp_path):
    config = transformers.DebertaV2Config(architectures=["DebertaV2ForTokenClassification"])
    config.save_pretrained(tmp_path)
    for source in (tmp_path, tmp_path / "config.json"):
        model, _ = small(source)
        assert type(model).__name__ == "DebertaV2ForTokenClassification"
        assert not model.config.relative_attention
        assert model.config.hidden_size < config.hidden_size


def test_the_full_size_is_loaded_from_its_folder(tmp_path):
    model, _ = small("type:whisper")
    model.save_pretrained(tmp_path)
    found = recipe(str(tmp_path), full_size=True, retie=False)
    assert (found.weights, found.config) == (str(tmp_path), {})
    opened = specimen_of(found, f"{tmp_path}/copy", loads=False)
    assert opened.model.name_or_path == f"{tmp_path}/copy"
    assert model(**opened.inputs).logits.isfinite().all()


def test_weights_that_there_is_no_room_to_copy_are_refused(tmp_path, monkeypatch):
    small("type:llama")[0].save_pretrained(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(Unbuildable, match="no room for a private copy"):
        specimen_of(recipe(str(tmp_path), full_size=True, retie=False), f"{tmp_path}/copy", loads=True)
    assert not (tmp_path / "copy").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "is not JSON"),
        ("[]", "no JSON object"),
        ("{}", "no model_type"),
        ('{"model_type": "lama"}', "did you mean llama"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "not valid"),
    ],
)
def test_a_bad_config_is_bad_input(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(BadInput, match=message):
        small(tmp_path)


@pytest.mark.parametrize("full_size", [False, True])
@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "llama", "quantization_config": {"quant_method": "awq"}}, "quantized with awq"),
        (
            {"model_type": "llava", "text_config": {"quantization_config": {"load_in_4bit": True}}},
            "quantized",
        ),
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "its own code"),
        (
            {"model_type": "phi3", "auto_map": {"AutoModelForCausalLM": "mine.Phi3ForCausalLM"}},
            "its own code",
        ),
    ],
)
def test_a_model_is_not_passed_off_as_its_plain_relative(tmp_path, config, reason, full_size):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(Unbuildable, match=reason):
        recipe(str(tmp_path), full_size, retie=False)


@pytest.mark.parametrize("full_size", [False, True])
def test_a_model_has_its_own_dtype(tmp_path, full_size):
    small("type:llama")[0].bfloat16().save_pretrained(tmp_path)
    opened = specimen_of(recipe(str(tmp_path), full_size, retie=False), f"{tmp_path}/copy", loads=True)
    assert opened.dtype == opened.model.dtype == torch.bfloat16


def test_a_type_that_borrows_its_class_reloads_its_own_save_whole(tmp_path):
    opened = specimen_of(recipe("type:param2moe", False, False), f"{tmp_path}/first", loads=True)
    twin, borrowed = opened.plain(torch.float32), type(opened.model).from_pretrained(opened.checkpoint)
    assert not_restored(twin, save_pretrained(twin, f"{tmp_path}/second")) is None
    assert not_restored(borrowed, save_pretrained(borrowed, f"{tmp_path}/third")) is not None


def test_a_bad_source_is_bad_input(tmp_path):
    for source, full_size, message in [
        ("type:lama", False, "did you mean llama"),
        ("type:llama", True, "has no weights"),
        (str(tmp_path), False, "has no config.json"),
        (str(tmp_path / "absent"), False, "no file or folder"),
    ]:
        with pytest.raises(BadInput, match=message):
            recipe(source, full_size, retie=False)
