"""The parts of a real model that a map may place apart."""

import transformers
from offcheck.worker.real.outline import _can_have, names_of, units_of
from torch import nn


def test_a_tie_that_is_declared_stays_together_though_its_tensors_are_apart():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
    assert [unit["group"] for unit in units_of(model)] == [0, 1, 2]
    model.get_expanded_tied_weights_keys = lambda all_submodels: {"2.bias": "0.bias"}
    assert [unit["group"] for unit in units_of(model)] == [0, 1, 0]
    assert names_of(model)["tensors"]["2.bias"] == "0.bias"


def test_a_base_is_loaded_alone_only_if_the_checkpoint_has_all_that_its_class_builds():
    config = transformers.BertConfig(hidden_size=12, num_hidden_layers=1, intermediate_size=4, vocab_size=8)
    assert _can_have(transformers.BertForSequenceClassification(config), "loaded_as=base")
    assert not _can_have(transformers.BertForMaskedLM(config), "loaded_as=base")
