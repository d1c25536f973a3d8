"""diffusers' pipelines, built from their signatures."""

import json

import pytest
import torch
from offcheck.models.diffusers import build, recipe, source_of, types
from offcheck.models.recipe import Unbuildable, make_inputs
from offcheck.models.steps import root_of, tensors_in


def small(source):
    found = recipe(str(source), full_size=False, retie=False)
    # As a case file would hand them back.
    return json.loads(json.dumps([found.config, found.inputs]))


def output(pipeline, inputs):
    torch.manual_seed(1)
    with torch.no_grad():
        return next(tensors_in(pipeline(**make_inputs(inputs))))[1]


def test_every_pipeline_that_is_kept_up_is_a_type():
    pipelines = {name for name in types() if name.endswith("Pipeline")}
    assert len(pipelines) > 200
    assert not pipelines & {"DiffusionPipeline", "AmusedPipeline"}
    assert "diffusers/pipelines/wan/pipeline_wan.py".startswith(source_of("WanPipeline"))


@pytest.mark.parametrize(
    ("name", "models"),
    [
        ("StableDiffusionControlNetInpaintPipeline", "vae text_encoder unet controlnet"),
        ("WanPipeline", "vae text_encoder transformer transformer_2"),
        ("QwenImagePipeline", "vae text_encoder transformer"),
        ("FluxPriorReduxPipeline", "image_encoder image_embedder text_encoder text_encoder_2"),
    ],
)
def test_each_model_runs_and_the_output_repeats(name, models):
    config, inputs = small(f"type:{name}")
    pipeline, ran = build(name, config), set()
    for key, model in root_of(pipeline).items():
        for module in model.modules():
            module.register_forward_pre_hook(lambda *_, key=key: ran.add(key))
    first = output(pipeline, inputs)
    assert ran == set(root_of(pipeline)) == set(models.split())
    assert first.std() > 0
    assert torch.equal(first, output(build(name, config), inputs))


def test_a_layer_is_resized_to_the_input_that_it_gets():
    config, inputs = small("type:FluxFillPipeline")
    settings = config["transformer"]["FluxTransformer2DModel"]
    # The latents, the masked image's, and a mask of 4 by 4 pixels to a latent, all in patches of 2 by 2.
    assert (settings["in_channels"], settings["out_channels"]) == (4 * (16 + 16 + 4 * 4), 4 * 16)
    assert make_inputs(inputs)["mask_image"].size == (32, 32)


def test_a_saved_pipeline_gets_pictures_at_either_size(tmp_path):
    name = "StableDiffusionImg2ImgPipeline"
    config, inputs = small(f"type:{name}")
    build(name, config).save_pretrained(tmp_path)
    again, same_inputs = small(tmp_path)
    assert same_inputs == inputs
    assert output(build(name, again), inputs).shape == (1, 3, 32, 32)
    assert recipe(str(tmp_path), full_size=True, retie=False).inputs["image"] == {"picture": 256}


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("LLaDA2Pipeline", "its signature names no class that can be built for `model`"),
        ("QwenImageEditPipeline", "its call stays too large"),
        ("VisualClozePipeline", "no inputs fit: ValueError: .*task_prompt"),
    ],
)
def test_a_pipeline_without_a_recipe_has_a_reason(name, reason):
    with pytest.raises(Unbuildable, match=f"^{reason}"):
        small(f"type:{name}")


def test_a_case_can_name_only_models_in_a_pipelines_package():
    with pytest.raises(ValueError, match="is no model"):
        build("DDPMPipeline", {"unet": {"pipeline_utils.DiffusionPipeline": {}}})
