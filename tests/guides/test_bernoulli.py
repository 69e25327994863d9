import math

import pytest
import torch
import torch.nn.functional as F
from pyro.infer import Trace_ELBO
from torch import nn

from pyrobcnn import Posterior
from pyrobcnn.guides import BernoulliGuide, ConcreteGuide, PointGuide
from pyrobcnn.models import MLP, NIN, BayesianNetwork, GaussianLikelihood, LeNet
from pyrobcnn.passes.bits import scaled_mask
from tests.cases import assert_same_moments, images, quiet_fit


def draws(model, guide, x, num=3000):
    return Posterior(model, guide).predict(x, num, return_samples=True).samples


@pytest.mark.parametrize(
    ("on", "masked"), [("output", ("hidden.0.weight", "hidden.0.bias")), ("input", ("out.weight",))]
)
def test_the_gradient_is_that_of_dropout_with_weight_decay(on, masked):
    rows, scale, keep = 200, 0.3, 0.7
    net, x, y = MLP(4, 3, widths=[6]).double(), torch.randn(10, 4).double(), torch.arange(10) % 3
    model = BayesianNetwork(net, "categorical", rows, prior_scale=scale)
    guide = BernoulliGuide(model, 1 - keep, on=on)
    torch.manual_seed(5)
    (Trace_ELBO().differentiable_loss(model, guide, x, y) / rows).backward()

    torch.manual_seed(5)
    F.cross_entropy(
        net.out(net.hidden[0](x).relu() * scaled_mask((10, 6), 1 - keep, x.dtype, x.device)), y
    ).backward()
    for name, weight in net.named_parameters():
        decay = 1 / (scale**2 * rows * (keep if name in masked else 1))
        torch.testing.assert_close(guide.mean_weights()[name].grad, weight.grad + decay * weight)


def test_the_kl_is_the_entropy_and_the_expected_prior():
    model = BayesianNetwork(nn.Linear(3, 2, bias=False), "gaussian", 5, prior_scale=2.0)
    guide = BernoulliGuide(model, 0.25)
    weight, prior = guide.mean_weights()["weight"].detach(), torch.distributions.Normal(0.0, 2.0)
    expected_log_prior = (0.75 * prior.log_prob(weight / 0.75) + 0.25 * prior.log_prob(0 * weight)).sum()
    entropy = -3 * (0.25 * math.log(0.25) + 0.75 * math.log(0.75))
    history = quiet_fit(model, guide, (torch.randn(5, 3), torch.randn(5, 2)), epochs=1).history
    assert 5 * history.kl[0] == pytest.approx(float(-entropy - expected_log_prior), rel=1e-5)


def test_lenet_all_masks_each_element_before_the_pooling():
    net, x = LeNet((1, 16, 16), 3, widths=(3, 4, 9)), torch.randn(1, 1, 16, 16)
    model = BayesianNetwork(net)
    with torch.no_grad():
        h = F.max_pool2d(F.dropout(net.conv1(x.expand(3000, -1, -1, -1))), 2)
        h = F.max_pool2d(F.dropout(net.conv2(h)), 2)
        oracle = net.fc2(F.dropout(net.fc1(h.flatten(1)).relu()))
    assert_same_moments(draws(model, BernoulliGuide(model), x)[:, 0], oracle)


def test_channel_masks_are_dropout2d():
    net = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(36, 2))
    model, x = BayesianNetwork(net), images(1)[0]
    with torch.no_grad():
        oracle = net[1:](F.dropout2d(net[0](x.expand(3000, -1, -1, -1)), 0.3))
    assert_same_moments(draws(model, BernoulliGuide(model, 0.3, by="channel"), x)[:, 0], oracle)


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.first, self.spatial = nn.Linear(36, 3), nn.Conv2d(2, 4, 3), nn.Dropout2d(0.2)

    def forward(self, x):
        h = self.spatial(self.first(x)).view(-1, 36)
        return self.last(F.dropout(h, 0.4, training=self.training))


def test_from_dropout_adopts_modules_and_functions():
    net, x = Functional(), images(1)[0]
    model = BayesianNetwork(net)
    guide = BernoulliGuide.from_dropout(model)
    assert guide.drop_probs == {"last": pytest.approx(1 - 0.8 * 0.6)}
    with torch.no_grad():
        assert_same_moments(draws(model, guide, x)[:, 0], net.train()(x.expand(3000, -1, -1, -1)))
        torch.testing.assert_close(
            Posterior(model, guide).predict_at_mean(x).probs, net.eval()(x).softmax(-1)
        )


def test_other_guides_turn_the_networks_own_dropout_off():
    model = BayesianNetwork(Functional(), num_data=24)
    losses = {Trace_ELBO().differentiable_loss(model, PointGuide(model), *images()).item() for _ in range(3)}
    assert len(losses) == 1


def test_the_default_spares_the_layer_that_runs_last():
    assert BernoulliGuide(BayesianNetwork(Functional())).drop_probs == {"first": 0.5}


def test_the_talks_networks_are_one_line_each():
    lenet, nin = BayesianNetwork(LeNet()), BayesianNetwork(NIN(widths=[4] * 8))
    assert BernoulliGuide(lenet).drop_probs == {"conv1": 0.5, "conv2": 0.5, "fc1": 0.5}
    assert BernoulliGuide(lenet, layers=["fc1"]).drop_probs == {"fc1": 0.5}
    assert BernoulliGuide(lenet, {"conv1": 0.1, "fc1": 0.4}).drop_probs == {"conv1": 0.1, "fc1": 0.4}
    assert list(BernoulliGuide(nin, layers=["conv2", "conv3"], on="input").drop_probs) == ["conv2", "conv3"]
    assert sum(p.numel() for p in BernoulliGuide(lenet).parameters()) == 431_080


def test_a_bayesian_head_is_masked_on_its_input():
    guide = BernoulliGuide(BayesianNetwork(LeNet(), layers=["fc2"]))
    assert (guide.drop_probs, guide.on) == ({"fc2": 0.5}, "input")


def test_a_layer_called_twice_keeps_its_mask():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 3)

        def forward(self, x):
            return self.layer(x) - self.layer(x)

    model = BayesianNetwork(Twice())
    assert not draws(model, BernoulliGuide(model, layers="layer"), torch.randn(4, 3), 10).any()


@pytest.mark.parametrize("start", [0.02, 0.4])
def test_concrete_finds_the_rate_that_minimises_the_bernoulli_objective(start):
    """With a linear model the objective has a closed form, which a grid minimises over the rate."""
    x = torch.randn(40, 4)
    y = x @ torch.full((4,), 0.15) + torch.randn(40)
    model = BayesianNetwork(nn.Linear(4, 1, bias=False), GaussianLikelihood(noise=1.0, learn=False))
    guide = ConcreteGuide(model, start)
    quiet_fit(model, guide, (x, y), epochs=600, lr=0.05, seed=0)

    weight, p = guide.mean_weights()["weight"].detach(), torch.linspace(0.01, 0.9, 500)
    cost = (x.square() @ weight.square().T).sum() + weight.square().sum()
    objective = cost / 2 * p / (1 - p) + 4 * (p * p.log() + (1 - p) * (1 - p).log())
    assert guide.drop_probs[""] == pytest.approx(float(p[objective.argmin()]), abs=0.06)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda m: BernoulliGuide(m, 1.0), r"\[0, 1\)"),
        (lambda m: BernoulliGuide(m, float("nan")), r"\[0, 1\)"),
        (lambda m: BernoulliGuide(m, {"fc1": -0.1}), "fc1"),
        (lambda m: BernoulliGuide(m, layers=["conv9"]), "conv9.*conv1"),
        (lambda m: BernoulliGuide(m, layers=[]), "no conv or dense layer"),
        (lambda m: BernoulliGuide(m, {"fc1": 0.1}, layers=["fc1"]), "Leave out"),
        (lambda m: BernoulliGuide(m, by="row"), "'element', 'channel'"),
        (lambda m: ConcreteGuide(m, 0.0), "cannot start at 0"),
        (BernoulliGuide.from_dropout, "no nn.Dropout"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make(BayesianNetwork(LeNet()))
