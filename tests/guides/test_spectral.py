"""The closed forms of the sparse-spectrum guides, each against an independent oracle."""

import math

import gpytorch
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro import poutine
from pyro.infer import Predictive, Trace_ELBO, TraceMeanField_ELBO
from torch.distributions import MultivariateNormal

from pyrobcnn import Posterior
from pyrobcnn.guides import FactorisedGuide, VSSGPGuide
from pyrobcnn.models import SpectralGP
from pyrobcnn.models.gp.kernels import ArcCosineKernel
from pyrobcnn.passes.activations import ACTIVATIONS, cos_moments, relu_moments, tanh_moments
from pyrobcnn.training.elbo import elbo_terms
from pyrobcnn.training.optimisers import trainable
from tests.cases import GP_CASES, assert_same_mean, gp_case, table

CLOSED_FORM = [name for name in GP_CASES if "classifier" not in name]


@given(st.floats(-4, 4), st.floats(0, 1), st.floats(1e-3, math.pi), st.sampled_from(["arc", *ACTIVATIONS]))
def test_feature_moments_agree_with_quadrature(mean, variance, half_width, kind):
    grid = torch.linspace(-8, 8, 4001).double()
    a, weights = (mean + math.sqrt(variance) * grid)[:, None], (-0.5 * grid**2).softmax(0)
    mean, variance, half_width = torch.tensor([mean, variance, half_width], dtype=torch.float64)
    if kind == "arc":
        values = (a + half_width * (torch.arange(200) - 99.5) / 100).cos()
        moments = cos_moments(mean, variance, half_width)
    else:
        values = ACTIVATIONS[kind](a)
        moments = {"cos": cos_moments, "relu": relu_moments, "tanh": tanh_moments}[kind](mean, variance)
    first, second = weights @ values.mean(1), weights @ values.square().mean(1)
    torch.testing.assert_close(moments, (first, second - first**2), atol=2e-4, rtol=0)


@pytest.mark.parametrize("name", ["squared_exponential", "spectral_mixture", "relu"])
def test_the_prior_covariance_is_the_gpytorch_kernel(name):
    x = torch.randn(4, 1 if name == "spectral_mixture" else 2).double()
    if name == "spectral_mixture":
        model = SpectralGP(1, num_features=30, kernel=name, num_components=2, lengthscale=0.8)
        model.frequency.data = torch.tensor([[0.0], [3.0]]).double()
        kernel = gpytorch.kernels.SpectralMixtureKernel(2).double()
        kernel.mixture_weights = torch.tensor([0.5, 0.5])
        kernel.mixture_means = (model.frequency.data[:, None] + 1e-9) / (2 * math.pi)
        kernel.mixture_scales = torch.full((2, 1, 1), 1 / (2 * math.pi * 0.8))
    else:
        model = SpectralGP(
            2, num_features=30, features="relu" if name == "relu" else "cos", lengthscale=[0.7, 2]
        )
        kernel = (ArcCosineKernel if name == "relu" else gpytorch.kernels.RBFKernel)(ard_num_dims=2).double()
        kernel.lengthscale = torch.tensor([0.7, 2.0])
    f = Predictive(model, num_samples=20_000, parallel=True)(x)["f"]
    assert_same_mean(f * f.mT, kernel(x).to_dense().detach().expand(2, 4, 4))


@pytest.mark.parametrize("name", CLOSED_FORM)
def test_closed_form_predictions_agree_with_predictive(name):
    model, guide, x, _ = gp_case(name)
    x = torch.cat([x[:2], 3 * x[2:3]])
    drawn = Predictive(model, guide=guide, num_samples=20_000, parallel=True)(x)
    prediction = Posterior(model, guide).predict(x)
    for site, std in (("f", prediction.epistemic_std), ("y", prediction.std)):
        assert_same_mean(drawn[site], prediction.mean.expand(2, -1, -1))
        assert_same_mean((drawn[site] - prediction.mean) ** 2, std.expand(2, -1, -1) ** 2)


@pytest.mark.parametrize("name", GP_CASES)
def test_the_estimator_has_the_expected_likelihood_of_sampled_weights(name):
    model, guide, x, y = gp_case(name)
    f = Predictive(model, guide=guide, num_samples=4000, parallel=True)(x)["f"]
    sampled = -model.likelihood(f).log_prob(y).sum(-1).detach()
    repeats = 200 if "classifier" in name else 2
    assert_same_mean(
        torch.stack([elbo_terms(model, guide, x, y)[0] for _ in range(repeats)]).detach(), sampled
    )


def expected_features(model, guide, x):
    """F and H, written out with an [N, K, Q] tensor."""
    q, offset = guide.q_features, model.standardise(x)[:, None] - guide.q_features.centre
    offset = offset / model.log_lengthscale.exp()
    angle = (offset * q.w_loc).sum(-1) + q.b_loc
    decay = torch.exp(-0.5 * ((offset * q.w_log_scale.exp()) ** 2).sum(-1))
    h, share = math.pi * q.b_spread.sigmoid(), model.log_variance.exp() / model.num_features
    first = (2 * share).sqrt() * decay * h.sin() / h * angle.cos()
    second = share * (1 + decay**4 * (2 * h).sin() / (2 * h) * (2 * angle).cos())
    v = q.w_log_scale.exp() ** 2
    kl = 0.5 * (v + q.w_loc**2 - v.log() - 1).sum() + (math.pi / h).log().sum()
    return first, first.T @ first + (second - first**2).sum(0).diag(), kl


@pytest.mark.parametrize("chunk", [50, 2**20])
def test_the_loss_and_its_gradient_are_the_collapsed_bounds(chunk, monkeypatch):
    monkeypatch.setattr("pyrobcnn.guides.spectral._CHUNK", chunk)
    (x, y), model = table(), SpectralGP(2, 2, num_features=7, num_data=24)
    guide = VSSGPGuide(model, phases="uniform")
    guide.start(x, y)
    first, gram, kl = expected_features(model, guide, x)
    bound = -kl - len(x) * model.y_scale.log().sum()
    for column, tau in zip(
        model.standard_targets(y).T, (model.y_scale / model.likelihood.noise) ** 2, strict=True
    ):
        s, projected = (gram + torch.eye(7) / tau).inverse(), first.T @ column
        bound = bound - len(x) / 2 * (2 * math.pi / tau).log() - tau / 2 * column @ column
        bound = bound + (s / tau).logdet() / 2 + tau / 2 * projected @ s @ projected
    loss = TraceMeanField_ELBO().differentiable_loss(model, guide, x, y)
    torch.testing.assert_close(loss, -bound)
    torch.testing.assert_close(*(torch.autograd.grad(value, trainable(guide)) for value in (loss, -bound)))


@pytest.mark.parametrize("frequencies", ["point", "fixed"])
def test_with_point_frequencies_the_bound_is_the_marginal_likelihood(frequencies):
    (x, y), model = table(), SpectralGP(2, num_features=7, num_data=24)
    guide = VSSGPGuide(model, frequencies=frequencies)
    guide.start(x, y[:, 0])
    sites = poutine.trace(guide).get_trace(x).nodes
    phi = (
        math.sqrt(2 / 7)
        * (model.standardise(x) / math.sqrt(2) @ sites["w"]["value"].T + sites["b"]["value"]).cos()
    )
    covariance = model.y_scale**2 * phi @ phi.T + model.likelihood.noise**2 * torch.eye(24)
    evidence = MultivariateNormal(model.y_mean.expand(24), covariance).log_prob(y[:, 0])
    assert TraceMeanField_ELBO().loss(model, guide, x, y[:, 0]) == pytest.approx(-evidence.item())
    assert (guide.q_features.w_loc.requires_grad) == (frequencies == "point")


def test_the_best_diagonal_loses_half_the_log_ratio_of_determinants():
    (x, y), model = table(), SpectralGP(2, num_features=7, num_data=24)
    y, full = y[:, 0], VSSGPGuide(model, phases="uniform")
    full.start(x, y)
    b = torch.eye(7) + (model.y_scale / model.likelihood.noise) ** 2 * expected_features(model, full, x)[1]
    diagonal = FactorisedGuide(model, phases="uniform", single_precision=False)
    diagonal.q_features.load_state_dict(full.q_features.state_dict())
    diagonal.a_loc.data, diagonal.a_log_scale.data = full.a_loc, -0.5 * b.diag().log()[None].detach()
    losses = [TraceMeanField_ELBO().loss(model, guide, x, y) for guide in (diagonal, full)]
    assert losses[0] - losses[1] == pytest.approx(0.5 * (b.diag().log().sum() - b.logdet()).item())


def test_minibatches_average_to_the_full_bound():
    model, guide, x, y = gp_case("fvssgp")
    halves = [sum(elbo_terms(model, guide, x[rows], y[rows])) for rows in (slice(12), slice(12, None))]
    torch.testing.assert_close(sum(halves) / 2, sum(elbo_terms(model, guide, x, y)))


def test_the_collapsed_guide_refuses_a_minibatch():
    model, guide, x, y = gp_case("vssgp")
    with pytest.raises(ValueError, match=r"all 24 rows.*FactorisedGuide"):
        Trace_ELBO().loss_and_grads(model, guide, x[:8], y[:8])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SpectralGP(0), "num_inputs"),
        (lambda: SpectralGP(2, lengthscale=[1, 2, 3]), "one for each input"),
        (lambda: SpectralGP(1, num_components=2), "spectral_mixture"),
        (lambda: SpectralGP(1, kernel="spectral_mixture", features="relu"), "cosines"),
        (lambda: VSSGPGuide(SpectralGP(1, 2, likelihood="categorical")), "FactorisedGuide"),
        (lambda: VSSGPGuide(SpectralGP(1, features="relu"), phases="uniform"), "cosine features"),
        (lambda: SpectralGP(2)(torch.zeros(5, 3)), r"\[rows, 2\]"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
