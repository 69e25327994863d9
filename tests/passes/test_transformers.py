"""A Hugging Face model, against the same model run by hand."""

import pytest
import torch

from pyrobcnn import Posterior
from pyrobcnn.guides import BernoulliGuide
from pyrobcnn.models import BayesianNetwork
from tests.cases import assert_same_moments
from tests.stand_ins import small_distilbert


@pytest.mark.parametrize("elsewhere", [0.0, 0.2])
def test_its_attention_dropout_counts(elsewhere):
    net = small_distilbert(dropout=elsewhere, seq_classif_dropout=elsewhere, attention_dropout=0.4)
    x = {"input_ids": torch.tensor([[2, 5, 7, 3], [2, 6, 3, 0]])}
    x["attention_mask"] = (x["input_ids"] > 0).long()
    model = BayesianNetwork(net, output="logits")
    draws = Posterior(model, BernoulliGuide.from_dropout(model)).predict(x, 1000, return_samples=True).samples
    by_hand = net.train()(**{key: part.repeat(1000, 1) for key, part in x.items()}).logits.view(1000, 2, 2)
    assert draws.std(0).min() > 0.001
    assert_same_moments(draws, by_hand)
