"""Predictions of numbers, against SciPy's distributions mixed by hand."""

import copy
import dataclasses
import pickle

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from pyrobcnn import RegressionPrediction
from pyrobcnn.evaluation import scores
from pyrobcnn.latent import Points
from pyrobcnn.models import (
    GaussianLikelihood,
    HeteroscedasticLikelihood,
    Likelihood,
    MixtureLikelihood,
    NegativeBinomialLikelihood,
    PoissonLikelihood,
    StudentTLikelihood,
)
from tests.cases import Waiting, assert_same_mean


class Own(Likelihood):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def forward(self, f):
        return self.make(f)


class DensityOnly(dist.TorchDistribution):
    """A Gamma that offers no mean, variance or cdf."""

    arg_constraints, support = {}, dist.constraints.positive

    def __init__(self, rate):
        self.gamma = dist.Gamma(0.7, rate)
        super().__init__(rate.shape)

    def sample(self, shape=()):
        return self.gamma.sample(shape)

    def log_prob(self, y):
        return self.gamma.log_prob(y)


class Sharper(GaussianLikelihood):
    def forward(self, f):
        return dist.Laplace(f, self.noise).to_event(1)


def spread(raw):
    return np.logaddexp(0, raw) / (2 * np.log(2)) + 1e-3


def sigmoid(f):
    return 1 / (1 + np.exp(-f))


# Each likelihood, the width of its f, and SciPy's distribution for each draw of f.
CASES = {
    "gaussian": (GaussianLikelihood(noise=0.5), 1, lambda f: stats.norm(f[0], 0.5)),
    "heteroscedastic": (HeteroscedasticLikelihood(), 2, lambda f: stats.norm(f[0], spread(f[1]))),
    "student_t": (StudentTLikelihood(noise=0.5, df=3.0), 1, lambda f: stats.t(3, f[0], 0.5)),
    "poisson": (PoissonLikelihood(), 1, lambda f: stats.poisson(np.exp(f[0]))),
    "negative_binomial": (NegativeBinomialLikelihood(), 1, lambda f: stats.nbinom(2, 2 / (2 + np.exp(f[0])))),
    "subclass": (Sharper(noise=0.5), 1, lambda f: stats.laplace(f[0], 0.5)),
    "exponential": (Waiting(), 1, lambda f: stats.expon(scale=np.exp(f[0]))),
    "no event": (
        Own(lambda f: dist.LogNormal(f[:, 0], 0.5)),
        1,
        lambda f: stats.lognorm(0.5, scale=np.exp(f[0])),
    ),
    "no cdf": (
        Own(lambda f: torch.distributions.Beta(f.exp(), 2.0)),
        1,
        lambda f: stats.beta(np.exp(f[0]), 2),
    ),
    "no discrete cdf": (
        Own(lambda f: dist.Binomial(9, logits=f)),
        1,
        lambda f: stats.binom(9, sigmoid(f[0])),
    ),
    "density only": (Own(lambda f: DensityOnly(f.exp())), 1, lambda f: stats.gamma(0.7, scale=np.exp(-f[0]))),
}


@pytest.fixture(params=CASES)
def case(request):
    likelihood, width, oracle = CASES[request.param]
    draws = 0.5 + 0.6 * torch.randn(5, 3, width, dtype=torch.float64)
    components = oracle(draws.permute(2, 0, 1).numpy())
    y = components.rvs(size=(5, 3), random_state=0)[0]
    return likelihood, draws, components, y


def density(components, y):
    return (getattr(components, "pmf", None) or components.pdf)(y).mean(0)


def test_moments_density_and_cdf_are_those_of_the_mixture(case):
    likelihood, draws, components, y = case
    p, means = likelihood.predict(draws), components.mean()
    expected = [
        means.mean(0),
        means.std(0),
        np.sqrt(means.var(0) + components.var().mean(0)),
        np.log(density(components, y)),
        components.cdf(y + 0.25).mean(0),
    ]
    found = [p.mean, p.epistemic_std, p.std, p.log_prob(y), p.cdf(y + 0.25)]
    np.testing.assert_allclose([values.flatten() for values in found], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("level", [0.001, 0.3, 0.975])
def test_a_quantile_is_the_least_value_whose_cdf_reaches_the_level(case, level):
    likelihood, draws, components, _ = case
    quantile = likelihood.predict(draws).quantile(level)[:, 0].numpy()
    assert (components.cdf(quantile).mean(0) > level - 1e-5).all()
    assert (components.cdf(quantile - 1e-3 * np.abs(quantile) - 1e-12).mean(0) < level).all()
    assert (density(components, quantile) > 0).all()


def test_crps_is_its_integral(case):
    likelihood, draws, components, y = case
    grid = np.sinh(np.linspace(-7, 7, 100_001))[:, None, None]
    squares = (components.cdf(grid).mean(1) - (grid[:, 0] >= y)) ** 2
    expected = integrate.trapezoid(squares, grid[:, 0], axis=0)
    np.testing.assert_allclose(likelihood.predict(draws).crps(y)[:, 0], expected, rtol=3e-3)


@pytest.mark.parametrize("name", ["student_t", "negative_binomial", "exponential"])
@pytest.mark.parametrize("factor", [0.6, 1.7])
def test_a_calibrated_prediction_is_still_one_distribution_on_its_support(name, factor):
    likelihood, _, _ = CASES[name]
    draws = (1 + 0.3 * torch.randn(4, 1, 1, dtype=torch.float64)).expand(4, 3000, 1)
    one, many = (likelihood.summary(draws[0, :1], factor).predict(Points(draws[:, :n])) for n in (1, 3000))
    belief, plain = many.belief, likelihood.predict(draws[:, :1])
    lower, upper = one.interval(0.9)
    assert (upper - lower > torch.sub(*plain.interval(0.9)[::-1])) == (factor > 1)
    assert lower >= 0 or name == "student_t"

    if name == "negative_binomial":
        y = torch.arange(3000.0, dtype=torch.float64)[:, None]
        masses, reached = belief.log_prob(y).exp(), belief.cdf(y)[:, 0]
    else:
        t = torch.linspace(-30 if name == "exponential" else -7, 7, 3000, dtype=torch.float64)[:, None]
        y, slope = (t.exp(), t.exp()) if name == "exponential" else (t.sinh(), t.cosh())
        masses = belief.log_prob(y).exp() * slope[:, 0] * (t[1] - t[0])
        reached = belief.cdf(y)[:, 0] + masses / 2
    torch.testing.assert_close(masses.cumsum(0), reached, atol=1e-3, rtol=0)
    mean = masses @ y
    torch.testing.assert_close(
        [one.mean[0], one.std[0]], [mean, (masses @ (y - mean) ** 2).sqrt()], rtol=5e-3, atol=0
    )


def test_a_gaussian_mixture_has_two_modes_for_each_of_two_targets():
    row = [0.0, 1.0, -5.0, 5.0, 0.0, 0.0]
    p = MixtureLikelihood(2).predict(torch.tensor([[row + [2 * v for v in row]]], dtype=torch.float64))
    for target, factor in enumerate([1, 2]):
        weights, components = (
            [1 - sigmoid(factor), sigmoid(factor)],
            stats.norm([-5 * factor, 5 * factor], 0.501),
        )
        assert p.mean[0, target] == pytest.approx(components.mean() @ weights)
        for level in (0.05, 0.5):
            assert components.cdf(p.quantile(level)[0, target].item()) @ weights == pytest.approx(
                level, abs=1e-6
            )


def test_correlated_targets_are_scored_together_and_bounded_apart():
    covariance = torch.tensor([[1.0, 1.8], [1.8, 4.0]], dtype=torch.float64)
    p = Own(lambda f: dist.MultivariateNormal(f, covariance)).predict(torch.zeros(1, 1, 2).double())
    assert p.log_prob([[1, 2]]) == pytest.approx(stats.multivariate_normal([0, 0], covariance).logpdf([1, 2]))
    assert p.quantile(0.9)[0].tolist() == pytest.approx(stats.norm.ppf(0.9, 0, [1, 2]))


def test_a_distribution_with_no_marginals_is_sampled():
    p = Own(lambda f: dist.Dirichlet(f.exp())).predict(torch.tensor([1.0, 2.0, 3.0]).log().expand(100, 1, 3))
    reached = stats.beta([1, 2, 3], [5, 4, 3]).cdf(p.quantile(0.8)[0])
    assert np.abs(reached - 0.8).max() < 4.5 * (0.8 * 0.2 / (100 * 256)) ** 0.5


def test_an_angle_lies_on_one_turn():
    p = Own(lambda f: dist.VonMises(f, 4.0)).predict(torch.zeros(1, 1, 1))
    assert [p.std.item(), p.cdf(0.7).item()] == pytest.approx(
        [stats.vonmises_line(4).std(), stats.vonmises(4).cdf(0.7)], rel=1e-3
    )


def test_targets_outside_the_support_have_no_density():
    p = Waiting().predict(torch.zeros(2, 2, 1))
    assert p.log_prob([-1.0, 1.0]).tolist() == [-np.inf, pytest.approx(-1)]
    assert p.cdf(-1.0).tolist() == [[0], [0]]


@given(st.sampled_from(list(CASES)[:7]), st.floats(-8, 12), st.floats(0, 5), st.floats(0.001, 0.999))
def test_quantiles_invert_the_cdf_at_any_scale(name, centre, width, level):
    likelihood, outputs, _ = CASES[name]
    draws = centre + width * torch.randn(6, 2, outputs, generator=torch.Generator().manual_seed(0)).double()
    p = likelihood.predict(draws)
    quantile = p.quantile(level)
    assert (p.cdf(quantile) >= level - 1e-12).all()
    assert (p.cdf(quantile - 1 if p.belief.is_discrete else quantile) < level + 1e-6).all()


@pytest.mark.parametrize("name", ["gaussian", "student_t", "exponential"])
def test_a_quantile_has_the_gradient_of_its_finite_difference(name):
    likelihood, draws = CASES[name][0], torch.randn(4, 2, 1, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda f: likelihood.predict(f).quantile(0.8), draws, eps=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["poisson", "negative_binomial"])
def test_a_counts_cdf_has_the_gradient_of_its_finite_difference(name):
    draws = torch.randn(3, 2, 1, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda f: CASES[name][0].predict(f).cdf([0, 2]), draws)


def test_a_prediction_keeps_its_shape_when_copied_and_its_fields_stay_tensors():
    p = PoissonLikelihood().predict(torch.randn(5, 3, 1))
    for other in (copy.deepcopy(p), pickle.loads(pickle.dumps(p)), p.to("cpu"), p.join([p])):
        assert torch.equal(other.quantile(0.1), p.quantile(0.1))
    assert set(p.tensors()) == {"mean", "std", "epistemic_std"}
    with pytest.raises((ValueError, TypeError), match="distribution"):  # its quantiles would be stale
        dataclasses.replace(p, std=2 * p.std)


def test_another_models_moments_make_a_gaussian():
    y = np.random.default_rng(0).normal(3, 2, 4000)
    p = RegressionPrediction.from_moments(np.full(4000, 3.0), 2)
    assert scores.log_likelihood(p, y) == pytest.approx(stats.norm(3, 2).logpdf(y).mean())
    assert_same_mean(p.covers(y, 0.9)[:, 0], torch.tensor([0.9, 0.9]))
    with pytest.raises(ValueError, match="one for each mean"):
        RegressionPrediction.from_moments([1.0, 2.0], [1.0, 1.0, 1.0])


@pytest.mark.parametrize(
    ("likelihood", "width", "y", "message"),
    [
        (PoissonLikelihood(), 1, [1.5], "1.5, outside the support of a Poisson"),
        (NegativeBinomialLikelihood(), 1, [-1], "-1, outside"),
        (Waiting(), 1, [-2.0], "-2, outside the support"),
        (MixtureLikelihood(), 4, [0.0], "three outputs for each component"),
        (HeteroscedasticLikelihood(), 3, [0.0], "two outputs for each target"),
        (StudentTLikelihood(2), 3, [[0.0] * 3], r"StudentTLikelihood\(3\)"),
        (Own(lambda f: f), 1, [0.0], "must return a distribution"),
        (Own(lambda f: dist.Normal(f, 1.0).to_event(2)), 1, [0.0], "Keep the rows"),
    ],
)
def test_what_cannot_be_scored_is_refused(likelihood, width, y, message):
    with pytest.raises((ValueError, TypeError), match=message):
        likelihood.check(torch.ones(1, width), torch.tensor(y))
