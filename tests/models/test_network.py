import copy

import pyro
import pytest
import torch
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.ops.stats import effective_sample_size
from pyro.optim import Adam
from torch import nn

from pyrobcnn import Posterior
from pyrobcnn.guides import BernoulliGuide, MeanFieldGuide, PointGuide
from pyrobcnn.models import MLP, BayesianNetwork, GaussianLikelihood
from tests.cases import classifier, convnet, images, quiet_fit


class Zoo(nn.Module):
    """Layers with options, tied weights, a skip connection, attention and `.view`."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 3, stride=2, padding=2, dilation=2, groups=2, padding_mode="reflect")
        self.norm, self.up = nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 4, 2, bias=False)
        self.a, self.b = nn.Linear(16, 16), nn.Linear(16, 16)
        self.b.weight = self.a.weight
        self.attention = nn.MultiheadAttention(16, 2, batch_first=True)
        self.out = nn.Linear(64, 3)

    def forward(self, x):
        h = self.up(self.norm(self.conv(x)).relu_()).view(-1, 4, 16)
        h = h + self.b(self.a(h).tanh())
        return self.out(self.attention(h, h, h)[0].flatten(1))


@pytest.mark.parametrize(
    "guide", [PointGuide, lambda m: BernoulliGuide(m, 0.0), lambda m: MeanFieldGuide(m, init_scale=1e-9)]
)
def test_without_noise_the_output_is_the_original_networks(guide):
    net, (x, _) = Zoo(), images()
    net(x)  # so that BatchNorm has statistics of its own
    model = BayesianNetwork(net)
    posterior, expected = Posterior(model, guide(model)), net.eval()(x).detach()
    torch.testing.assert_close(posterior.predict(x, 3).probs, expected.softmax(-1))
    torch.testing.assert_close(posterior.predict_at_mean(x).probs, expected.softmax(-1))
    torch.testing.assert_close(Predictive(model, guide=posterior.guide, num_samples=2)(x)["f"][1], expected)


def test_training_never_touches_the_users_network():
    net = convnet()
    before = copy.deepcopy(net.state_dict())
    model = BayesianNetwork(net)
    quiet_fit(model, BernoulliGuide(model), images(), epochs=2)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert not torch.equal(model.net[1].running_mean, net[1].running_mean)


def test_the_prior_skips_norms_and_frozen_layers_and_those_stay_as_they_are():
    net = convnet()
    assert BayesianNetwork(net).weight_names == [f"{i}.{p}" for i in (0, 4, 7) for p in ("weight", "bias")]
    net[:2].requires_grad_(False)
    model = BayesianNetwork(net, layers=["7"])
    assert model.weight_names == ["7.weight", "7.bias"]
    quiet_fit(model, MeanFieldGuide(model), images(), epochs=2)
    torch.testing.assert_close(model.net[:2].state_dict(), net[:2].state_dict(), rtol=0, atol=0)
    assert not torch.equal(model.net[4].weight, net[4].weight)


def test_predictive_survives_a_prior_that_overflows():
    model = BayesianNetwork(MLP(2, 3, widths=[64] * 12), prior_scale=1e4)
    drawn = Predictive(model, guide=PointGuide(model), num_samples=2)(torch.randn(5, 2))
    assert drawn["f"].isfinite().all()
    assert drawn["y"].shape == (2, 5)


@pytest.fixture
def conjugate():
    x = torch.randn(30, 2)
    y = x @ torch.tensor([1.0, -1.0]) + torch.randn(30)
    model = BayesianNetwork(nn.Linear(2, 1, bias=False), GaussianLikelihood(noise=1.0, learn=False), 30)
    covariance = (x.T @ x + torch.eye(2)).inverse()
    return model, x, y, covariance @ x.T @ y, covariance.diag().sqrt()


def test_nuts_finds_the_conjugate_posterior(conjugate):
    model, x, y, mean, std = conjugate
    mcmc = MCMC(NUTS(model), num_samples=150, warmup_steps=40, disable_progbar=True)
    mcmc.run(x, y)
    weights = mcmc.get_samples()["net.weight"].reshape(150, 2)
    z = (weights - mean) / std
    for values, expected, variance in ((z, 0, 1), (z**2, 1, 2)):
        standard_error = (variance / effective_sample_size(values[None])).sqrt()
        assert ((values.mean(0) - expected).abs() < 3.5 * standard_error).all()
    assert Predictive(model, mcmc.get_samples(), parallel=True)(x)["f"].shape == (150, 30, 1)


@pytest.mark.parametrize("elbo", [Trace_ELBO, TraceMeanField_ELBO])
def test_autonormal_finds_the_conjugate_mean(conjugate, elbo):
    model, x, y, mean, std = conjugate
    with pyro.get_param_store().scope():
        guide = AutoNormal(model)
        svi = SVI(model, guide, Adam({"lr": 0.03}), elbo())
        for _ in range(200):
            svi.step(x, y)
        assert ((guide.median()["net.weight"][0] - mean).abs() < std).all()
        for parallel in (False, True):
            assert Predictive(model, guide=guide, num_samples=4, parallel=parallel)(x)["f"].shape == (
                4,
                30,
                1,
            )


def test_a_network_that_vmap_cannot_run_says_so_and_still_predicts():
    class Branching(MLP):
        def forward(self, x):
            h = self.hidden[0](x)
            return self.out(h if h.isfinite().all() else -h)

    model = BayesianNetwork(Branching(2, 3, widths=[8]))
    with pytest.warns(UserWarning, match="one by one"):
        prediction = Posterior(model, BernoulliGuide(model)).predict(torch.randn(4, 2), 20)
    assert (prediction.mutual_information > 0).all()


def test_plain_svi_needs_num_data_and_matching_targets():
    model, guide = classifier()
    (x, y), loss = images(), Trace_ELBO().loss
    with pytest.raises(ValueError, match="24 rows but y has shape"):
        loss(model, guide, x, y[:1])
    model.num_data = None
    with pytest.raises(ValueError, match="num_data"):
        loss(model, guide, x, y)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BayesianNetwork(convnet(), "gamma"), "'categorical', 'gaussian'"),
        (lambda: BayesianNetwork(convnet(), num_data=0), "num_data"),
        (lambda: BayesianNetwork(convnet(), prior_scale=0), "prior_scale"),
        (lambda: BayesianNetwork(convnet(), layers=["head"]), "no layer or parameter named 'head'"),
        (lambda: BayesianNetwork(nn.ReLU()), "no weights"),
        (lambda: BayesianNetwork(nn.LazyLinear(2)), "lazy"),
        (lambda: BayesianNetwork(nn.Linear), "instance"),
        (lambda: BernoulliGuide(convnet()), "guide for a BayesianNetwork"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_a_classifier_that_ends_in_a_softmax_is_refused():
    x = torch.randn(4, 2)
    with pytest.raises(ValueError, match="Remove the softmax"):
        BayesianNetwork(nn.Sequential(nn.Linear(2, 3), nn.Softmax(1)))(x)
    assert BayesianNetwork(nn.Sequential(nn.Linear(2, 3), nn.Softmax(1), nn.Linear(3, 3)))(x).shape == (4, 3)
