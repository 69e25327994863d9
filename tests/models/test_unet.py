"""Segmentation: the U-Net, its score, and its memory."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import jaccard_score
from torch.utils.data import StackDataset

from pyrobcnn import Posterior, load
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import BernoulliGuide
from pyrobcnn.models import BayesianNetwork, CategoricalLikelihood, UNet
from tests.cases import quiet_fit


def bayesian(widths=(4, 8)):
    net = UNet(1, 3, widths=widths)
    model = BayesianNetwork(net, CategoricalLikelihood(ignore_index=255))
    return model, BernoulliGuide(model, 0.2, layers=net.middle, on="input")


@given(st.integers(1, 20), st.integers(1, 20))
def test_any_size_of_image_gets_a_class_for_each_pixel(height, width):
    assert UNet(2, 5, widths=(2, 3, 4)).eval()(torch.zeros(1, 2, height, width)).shape == (
        1,
        5,
        height,
        width,
    )


def test_it_learns_around_unlabelled_pixels_and_reloads(tmp_path):
    y = torch.randint(3, (16, 3, 3)).repeat_interleave(4, 1).repeat_interleave(4, 2)
    x = y[:, None] + 0.2 * torch.randn(16, 1, 12, 12)
    y[:, :2] = 255
    quiet_fit(*bayesian(), (x, y), epochs=60, lr=0.03).save(tmp_path / "m")
    assert scores.mean_iou(load(tmp_path / "m").predict(x, 5), y) > 0.9


def test_conformal_scores_leave_out_unlabelled_pixels():
    posterior, x, y = Posterior(*bayesian()), torch.randn(3, 1, 4, 4), torch.full((3, 4, 4), 255)
    y[:, 0, 0] = 2
    expected = 1 - posterior.predict(x, 4, seed=0, joint=True).probs[:, 2, 0, 0].double()
    torch.testing.assert_close(posterior.conformalize(x, y, num_samples=4).conformal.scores, expected)


def test_mean_iou_is_scikit_learns_over_the_classes_that_are_labelled():
    y = torch.tensor([0, 2, 255])[torch.randint(3, (4, 6, 6))]
    prediction = CategoricalLikelihood(ignore_index=255).predict(torch.randn(1, 4, 3, 6, 6))
    truth, found = (labels[y != 255].numpy() for labels in (y, prediction.labels))
    expected = jaccard_score(truth, found, labels=[0, 2], average="macro")
    assert scores.mean_iou(prediction, y) == pytest.approx(expected)


def test_large_images_are_read_and_drawn_one_at_a_time(monkeypatch):
    monkeypatch.setattr("pyrobcnn.prediction.inputs._BLOCK", 300)
    monkeypatch.setattr("pyrobcnn.footprint._CPU_CHUNK", 4000)
    posterior, x, blocks, chunks = Posterior(*bayesian()), torch.randn(3, 1, 16, 16), [], []
    predict_block, draw = posterior._predict_block, posterior.family.draw
    posterior._predict_block = lambda x, *rest: blocks.append(len(x)) or predict_block(x, *rest)
    posterior.family.draw = lambda x, draws: chunks.append((len(x), len(draws.indices))) or draw(x, draws)
    posterior.predict(StackDataset(x, torch.zeros(3)), 4)
    assert (blocks, chunks) == ([1] * 3, [(1, 1)] * 12)
