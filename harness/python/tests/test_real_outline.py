"""The parts of a real model that a map may place apart."""

from offcheck.worker.real.outline import names_of, units_of
from torch import nn


def test_a_tie_that_is_declared_stays_together_though_its_tensors_are_apart():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
    assert [unit["group"] for unit in units_of(model)] == [0, 1, 2]
    model.get_expanded_tied_weights_keys = lambda all_submodels: {"2.bias": "0.bias"}
    assert [unit["group"] for unit in units_of(model)] == [0, 1, 0]
    assert names_of(model)["tensors"]["2.bias"] == "0.bias"
