"""The closed-form kernel of a `SpectralGP`, and the marginal likelihood and sampler that use such kernels."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal, Normal

from pyrobcnn.models import SpectralGP
from pyrobcnn.models.gp import metropolis
from pyrobcnn.models.gp.covariance import Covariance
from pyrobcnn.models.gp.hyperprior import log_lengthscale_prior
from pyrobcnn.models.gp.marginal import log_marginal
from tests.cases import assert_gaussian, assert_same_mean

MODELS = {
    **{kernel: {"kernel": kernel} for kernel in ("squared_exponential", "matern12", "matern32", "matern52")},
    "mixture with a trend": {"kernel": "spectral_mixture", "num_components": 2, "trend": True},
    "relu": {"features": "relu"},
    "tanh": {"features": "tanh"},
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_it_is_the_covariance_of_the_models_prior_and_of_its_own_draws(name):
    model = SpectralGP(2, num_features=20, **MODELS[name])
    model.log_lengthscale.normal_(0, 0.3)
    model.log_variance.normal_(0, 0.3)
    if model.is_mixture:
        model.frequency.normal_()
    x = torch.randn(4, 2).double()
    covariance = Covariance.of(model)
    sites = {site: model.prior(site).sample(torch.Size([8000])) for site in "wba"}
    assert_gaussian(model.f(x, sites)[..., 0], torch.zeros(4), covariance(x, x)[0])

    sloped = replace(covariance, log_slope_variance=torch.zeros(1).double())
    torch.testing.assert_close(sloped(x, x), covariance(x, x) + x @ x.T / 2)
    torch.testing.assert_close(sloped.diagonal(x)[0], sloped(x, x)[0].diag(), atol=1e-5, rtol=1e-5)
    assert_gaussian(sloped.functions(4000)(x)[:, 0, :, 0], torch.zeros(4), sloped(x, x)[0])


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 3), min_size=1, max_size=6), st.floats(0.01, 3))
def test_a_weight_is_a_number_of_copies_in_the_marginal_likelihood_and_its_gradient(copies, noise):
    weights = torch.tensor(copies)
    x, y = torch.randn(2, len(copies), generator=torch.Generator().manual_seed(0)).double()
    theta = torch.tensor([0.7, noise], dtype=torch.float64, requires_grad=True)

    def kernel(rows):
        return (-theta[0] * (rows[:, None] - rows) ** 2).exp()

    ours = log_marginal(kernel(x), y, theta[1:], weights.double())
    every_x, every_y = x.repeat_interleave(weights), y.repeat_interleave(weights)
    covariance = kernel(every_x) + theta[1] * torch.eye(len(every_x))
    oracle = MultivariateNormal(torch.zeros_like(every_y), covariance).log_prob(every_y)
    torch.testing.assert_close(
        [ours, *torch.autograd.grad(ours, theta)], [oracle, *torch.autograd.grad(oracle, theta)]
    )


def test_the_length_scales_prior_is_a_shared_level_plus_a_deviation_for_each():
    oracle = MultivariateNormal(torch.full((3,), math.log(3) / 2), torch.eye(3) + 1.5**2)
    values = torch.randn(5, 3)
    differences = log_lengthscale_prior(values) - oracle.log_prob(values)
    torch.testing.assert_close(differences, differences[:1].expand(5))


def test_the_particles_follow_a_skewed_posterior(monkeypatch):
    monkeypatch.setattr(metropolis, "NUM_PARTICLES", 600)
    x = torch.linspace(0, 3, 5).double()
    y = torch.tensor([[0.3, 1.1, 0.2, -1.4, -0.6]]).double()
    shape = (-((x[:, None] - x) ** 2)).exp()
    family = metropolis.Family(
        kernel=lambda theta: theta[:, 0, None, None].exp() * shape,
        noise=lambda theta: theta[:, 1, None, None].exp(),
        log_prior=lambda theta: Normal(-1.0, 1.5).log_prob(theta).sum(1),
    )
    grid = torch.cartesian_prod(*[torch.linspace(-9, 6, 90).double()] * 2)
    covariances = family.kernel(grid) + family.noise(grid) * torch.eye(5)
    density = MultivariateNormal(torch.zeros(5).double(), covariances).log_prob(y) + family.log_prior(grid)
    particles = metropolis.draw_particles(family, grid[density.argmax()], y, torch.ones(5).double())
    for power in (1, 2):
        assert_same_mean(particles**power, (density.softmax(0) @ grid**power).expand(2, -1))
