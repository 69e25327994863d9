"""The loss that `fit` takes without tracing, against the stock ELBO."""

import pyro
import pytest
import torch
from pyro import poutine
from pyro.distributions import Laplace, Normal, StudentT
from pyro.infer import TraceMeanField_ELBO
from torch import nn

from pyrobcnn.guides import BernoulliGuide
from pyrobcnn.models import DSN, MLP, BayesianNetwork
from pyrobcnn.seeding import Stream
from pyrobcnn.training.batches import Batch
from pyrobcnn.training.optimisers import trainable
from pyrobcnn.training.ranks import Ranks
from pyrobcnn.training.step import Stepper
from pyrobcnn.training.untraced import Decaying
from tests.cases import NETWORK_GUIDES, classifier, convnet, images, quiet_fit


def stepper_for(guide, batch):
    return Stepper(guide, torch.optim.SGD(trainable(guide)), Stream(0), Ranks(), example=batch)


def assert_stock(guide, batch):
    stepper = stepper_for(guide, batch)
    assert stepper.untraced is not None
    loss = stepper.evaluate(Batch(batch, 1.0)).sum()
    torch.manual_seed(0)  # as the stepper's stream
    stock = TraceMeanField_ELBO().differentiable_loss(guide.model, guide, *batch) / guide.model.num_data
    expected = torch.autograd.grad(stock, trainable(guide))
    torch.testing.assert_close([loss, *(p.grad for p in trainable(guide))], [stock.detach(), *expected])


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", NETWORK_GUIDES)
def test_the_loss_and_its_gradient_are_the_stock_ones(name, weighted):
    (model, guide), (x, y) = classifier(name, rows=100), images()
    model.prior_scale = 0.3
    assert_stock(guide, (x, y, torch.rand(24)) if weighted else (x, y))


@pytest.mark.parametrize("name", ["point", "bernoulli", "adopted", "concrete", "meanfield"])
def test_they_are_under_any_prior(name):
    gaussians = {"0": Normal(0.0, 0.2), "7.bias": Normal(0.0, 3.0)}
    others = {"0": Laplace(0.0, 0.3), "4": StudentT(3.0, 0.0, 0.5), "7": Normal(0.1, 2.0)}
    for prior in (gaussians, others, *(["learned"] if name == "meanfield" else [])):
        guide = NETWORK_GUIDES[name](BayesianNetwork(convnet(), num_data=24, prior=prior))
        guide.start(*images())
        assert_stock(guide, images())
        is_decay = prior is gaussians and name not in ("concrete", "meanfield")
        assert isinstance(stepper_for(guide, images()).untraced, Decaying) == is_decay


def test_with_companion_heads_a_frozen_weight_and_a_learned_noise():
    model = BayesianNetwork(DSN((2, 5, 5), 3, widths=[2] * 8), "hinge", 50)
    guide = BernoulliGuide(model, 0.2, layers=["conv2"])
    guide.mean_weights()["conv1.weight"].requires_grad_(False)
    assert_stock(guide, images())
    assert_stock(BernoulliGuide(BayesianNetwork(MLP(2), "gaussian", 50)), (torch.randn(9, 2), torch.randn(9)))


class Penalised(nn.Linear):
    def forward(self, x):
        pyro.factor("penalty", -1e3 * self.bias.square().sum())
        return super().forward(x)


def test_what_only_a_trace_would_see_is_traced():
    class Own(BernoulliGuide):
        pass

    (model, guide), batch = classifier(), images()
    assert stepper_for(Own(model), batch).untraced is None
    with poutine.scale(scale=2.0):
        assert stepper_for(guide, batch).untraced is None
    model = BayesianNetwork(nn.Sequential(nn.Linear(2, 2), Penalised(2, 2)), "gaussian")
    trained = quiet_fit(
        model, BernoulliGuide(model), (torch.randn(20, 2), 3 + torch.randn(20, 2)), epochs=150
    )
    assert trained.mean_network()[1].bias.abs().max() < 0.1
