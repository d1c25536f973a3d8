"""What a saved checkpoint shows by itself."""

import copy

import pytest
import torch
from offcheck.models.saved import drift, unwritten
from safetensors.torch import save_file
from torch import nn

ONES = torch.ones(2)


@pytest.mark.parametrize(
    ("saved", "found"),
    [
        ({"norm": 2 * ONES, "scale": ONES}, None),
        ({"norm": ONES.bfloat16(), "scale": ONES}, "no*"),
        ({"norm": 2 * ONES}, "scale"),
        ({"norm": 2 * ONES, "scale": 0 * ONES}, "scale"),
        ({"norm": 2 * ONES, "scale": ONES, "other": (torch.nan * ONES).to(torch.float8_e4m3fn)}, "other"),
    ],
)
def test_each_pattern_needs_a_new_tensor_and_none_may_gain_a_nan(tmp_path, saved, found):
    save_file(saved, tmp_path / "model.safetensors")
    assert unwritten(str(tmp_path), {"norm": ONES}, ["no*", "scale"]) == found


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("both", [True, False])
@torch.no_grad()
def test_the_margin_lets_rounding_through_but_not_half_a_transform(dtype, both):
    torch.manual_seed(0)
    source = nn.Sequential(nn.Linear(16, 16, bias=False), nn.Linear(16, 16)).to(dtype)
    inputs, model, scales = {"input": torch.randn(8, 16)}, copy.deepcopy(source), 2 + torch.rand(16)
    model[0].weight.mul_(scales[:, None])
    if both:
        model[1].weight.div_(scales)
    found = drift(source, inputs, model(inputs["input"].to(dtype)))
    assert (found["by"] <= found["margin"]) == both
