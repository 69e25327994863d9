import math

import pytest
import torch
from scipy.optimize import minimize_scalar
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from pyrobcnn import Posterior
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import BernoulliGuide, PointGuide
from pyrobcnn.models import MLP, BayesianNetwork
from tests.cases import Waiting, assert_same_mean, classifier, images, regressor


def point(likelihood):
    net = nn.Linear(1, 1)
    net.weight.data.fill_(0.5), net.bias.data.fill_(2)
    model = BayesianNetwork(net, likelihood)
    return Posterior(model, PointGuide(model))


@pytest.mark.parametrize("rows", [1, 5, 30])
@pytest.mark.parametrize("noise", [0.3, 1e4])
def test_few_rows_leave_the_mean_coverage_at_95_percent(rows, noise):
    posterior, x, coverages = Posterior(*regressor(PointGuide)), torch.zeros(rows, 1), []
    mean = posterior.predict(x, 1).mean
    for _ in range(60):
        _, upper = (
            posterior.calibrate(x, mean + noise * torch.randn(rows, 1), num_samples=1)
            .predict(x, 1)
            .interval()
        )
        coverages.append(torch.erf((upper - mean)[0, 0] / noise / math.sqrt(2)))
    assert_same_mean(torch.stack(coverages), torch.tensor([0.95, 0.95]))


def test_the_temperature_is_the_one_that_all_the_draws_would_give():
    posterior, (x, y) = Posterior(*classifier()), images(200)
    logits = posterior.predict(x, 20, seed=0, return_samples=True).samples.double()

    def cost(s):
        return -(logits / math.exp(s)).softmax(2).mean(0)[range(200), y].log().sum().item() + 2 * s**2

    found = math.log(posterior.calibrate(x, y, num_samples=20).calibration)
    assert cost(found) < minimize_scalar(cost, bounds=(-3, 3)).fun + 0.001 < cost(0)  # in nats, over all rows


def test_counts_that_vary_too_much_get_wider_intervals_that_stay_counts():
    posterior, x = point("poisson"), torch.randn(1200, 1)
    y = torch.poisson((2 + 0.5 * x).exp() * torch.distributions.Gamma(5.0, 5.0).sample(x.shape))
    before = posterior.predict(x[600:], 1)
    after = posterior.calibrate(x[:600], y[:600], num_samples=1).predict(x[600:], 1)
    assert (
        scores.coverage(before, y[600:])
        < 0.95 - 4.5 * (0.95 * 0.05 / 600) ** 0.5
        < scores.coverage(after, y[600:])
    )
    assert scores.nll(after, y[600:]) < scores.nll(before, y[600:])
    lower, _ = after.interval()
    assert torch.equal(lower, lower.round().clamp_min(0))


def test_a_right_likelihood_of_your_own_is_left_alone():
    posterior, x = point(Waiting()), torch.randn(2000, 1)
    y = Waiting()(2 + 0.5 * x).sample()
    assert posterior.calibrate(x, y, num_samples=1).calibration == pytest.approx(
        1, abs=4.5 / (2 * 2000) ** 0.5
    )


def test_a_likelihood_that_no_factor_can_mend_is_pointed_out():
    x = torch.randn(200, 1)
    with pytest.warns(UserWarning, match="limit.*negative_binomial"):
        point("poisson").calibrate(x, torch.randint(300, (200,)), num_samples=1)


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_a_classifier_predicts_and_calibrates_without_keeping_its_draws(monkeypatch):
    monkeypatch.setattr("pyrobcnn.footprint._CPU_CHUNK", 20_000)
    model, x = BayesianNetwork(MLP(2, 50, widths=[8])), torch.randn(4, 2)
    posterior = Posterior(model, BernoulliGuide(model))
    posterior.predict(x, 1)
    with Largest() as largest:
        posterior.calibrate(x, range(4), num_samples=400).predict(x, 400)
    assert 0 < largest.size < 400 * 4 * 50 / 10
