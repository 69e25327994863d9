"""Few rows, BoTorch's kernels, classes, and a GP on a network."""

import copy

import gpytorch
import pytest
import torch
from botorch.models.utils.gpytorch_modules import get_covar_module_with_dim_scaled_prior
from botorch.test_functions import Hartmann
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.optim import Adam
from sklearn.datasets import make_moons
from torch import nn

from pyrobcnn import Posterior, load
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import BaselineGuide, FactorisedGuide, VSSGPGuide
from pyrobcnn.models import MLP, SGPR, SVGP, ExactGP, SpectralGP
from pyrobcnn.models.gp.dirichlet import as_regression
from tests.cases import (
    assert_gaussian,
    assert_same_mean,
    assert_samples_agree,
    convnet,
    images,
    quiet_fit,
    table,
)


def hartmann(rows, seed):
    x = torch.rand(rows, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return x, Hartmann(6)(x)


def exact(x, y, **options):
    model = ExactGP(x.shape[1], y[0].numel(), **options)
    return quiet_fit(model, BaselineGuide(model, restarts=1), (x, y), seed=0)


def test_fifteen_rows_leave_the_length_scales_finite_and_averaging_makes_the_intervals_honest():
    x, y = hartmann(300, seed=99)
    results = {True: [], False: []}
    for seed in range(4):
        for average, own in results.items():
            posterior = exact(*hartmann(15, seed), average=average)
            assert posterior.model.kernels[0].base_kernel.lengthscale.max() < 100
            own.append(scores.summary(posterior.predict(x), y)["coverage"])
    assert sum(results[False]) / 4 + 0.05 < sum(results[True]) / 4
    assert 0.85 < sum(results[True]) / 4 < 0.99


def test_the_averaged_gp_is_the_mixture_of_its_particles_gps():
    x, y = table(12)
    posterior = exact(x, y)
    model, new = posterior.model, x[:3] + 1
    means, covariances = [], []
    for particle in model.gps[1].particles.exp():
        rows = model.standardise(torch.cat([x, new])) / particle[:2]
        kernel = particle[2] * (-torch.cdist(rows, rows).square() / 2).exp()
        gain = kernel[12:, :12] @ (kernel[:12, :12] + (particle[3] + 1e-8) * torch.eye(12)).inverse()
        means.append(model.y_mean[1] + model.y_scale[1] * gain @ model.standard_targets(y)[:, 1])
        covariances.append(model.y_scale[1] ** 2 * (kernel[12:, 12:] - gain @ kernel[:12, 12:]))
    means = torch.stack(means)
    covariance = torch.stack(covariances).mean(0) + means.T.cov(correction=0)
    prediction = posterior.predict(new)
    torch.testing.assert_close(
        [prediction.mean[:, 1], prediction.epistemic_std[:, 1] ** 2], [means.mean(0), covariance.diag()]
    )
    assert_gaussian(posterior.sample(new, 4000, noise=False, seed=0)[..., 1], means.mean(0), covariance)
    assert_samples_agree(posterior, new)
    targets = Predictive(model, guide=posterior.guide, num_samples=4000, parallel=True)(new)["y"]
    assert_same_mean((targets - prediction.mean) ** 2, prediction.std.expand(2, -1, -1) ** 2)


def test_a_further_step_discards_the_particles():
    x, y = table(12)
    posterior = exact(x, y)
    SVI(posterior.model, posterior.guide, Adam({}), Trace_ELBO()).step(x, y)
    assert posterior.model.num_particles == 1


@pytest.mark.parametrize("kind", [ExactGP, SVGP])
def test_botorchs_kernel_stays_within_its_bounds(kind, tmp_path):
    x = torch.rand(30, 2, dtype=torch.float64)
    y = (300 * x[:, 0]).sin()  # wants a length-scale below the bound
    model = kind(
        2, kernel=get_covar_module_with_dim_scaled_prior(2), **({"num_inducing": 8} if kind is SVGP else {})
    )
    posterior = quiet_fit(
        model,
        BaselineGuide(model, restarts=1),
        (x, y),
        epochs=20 if kind is SVGP else 3,
        lr=None if kind is ExactGP else 0.5,
    )
    assert model.kernels[0].lengthscale.min() >= 0.025
    posterior.save(tmp_path / "m")
    loaded = load(tmp_path / "m", kernel=get_covar_module_with_dim_scaled_prior(2))
    torch.testing.assert_close(loaded.predict(x).tensors(), posterior.predict(x).tensors())


def test_a_prior_of_bounded_support_holds_too():
    x, y = table()
    kernel = gpytorch.kernels.RBFKernel(lengthscale_prior=gpytorch.priors.UniformPrior(0.5, 0.8))
    assert 0.5 <= exact(x, y[:, 0], kernel=kernel).model.kernels[0].lengthscale.item() <= 0.8


def test_classes_become_gpytorchs_dirichlet_targets():
    labels = torch.tensor([2, 0, 1, 1])
    oracle = gpytorch.likelihoods.DirichletClassificationLikelihood(labels, dtype=torch.float64)
    torch.testing.assert_close(
        as_regression(labels.double(), 3), (oracle.transformed_targets.T, oracle.noise.T)
    )


def test_the_exact_classifier_conditions_on_those_targets_with_their_own_noise():
    x, y = table()
    labels = y[:, 0].argsort().argsort() // 8
    model = ExactGP(2, 3, likelihood="categorical", lengthscale=2.0, num_data=24)
    guide = BaselineGuide(model, restarts=1)
    guide.start(x, labels)
    targets, noise = (part[:, 2] for part in as_regression(labels.double(), 3))
    kernel = targets.var(correction=0) * (-torch.cdist(x, x).square() / 8).exp()
    gain = kernel[:4] @ (kernel + noise.diag()).inverse()
    mean, variance, _ = model.marginals(x[:4])
    expected = (
        targets.mean() + gain @ (targets - targets.mean()),
        (kernel[:4, :4] - gain @ kernel[:, :4]).diag(),
    )
    torch.testing.assert_close((mean[0, :, 2], variance[0, :, 2]), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "epochs"),
    [
        (lambda: ExactGP(2, 2, likelihood="categorical"), 1),
        (lambda: SGPR(2, 2, likelihood="categorical", num_inducing=16), 1),
        (lambda: SVGP(2, 2, likelihood="categorical", num_inducing=16), 100),
        (lambda: SVGP(2, likelihood="binary", num_inducing=16), 100),
    ],
)
def test_a_baseline_classifies_and_is_unsure_far_away(make, epochs):
    x, y = map(torch.tensor, make_moons(400, noise=0.15, random_state=0))
    model = make()
    posterior = quiet_fit(model, BaselineGuide(model, restarts=1), (x[:150], y[:150]), epochs=epochs, seed=0)
    assert scores.error(posterior.predict(x[150:]), y[150:]) < 0.05
    assert posterior.predict([[40.0, 40.0]], 1000).probs.max() < 0.65


def test_the_svgp_takes_large_counts():
    x = torch.linspace(0, 6, 200)
    rate = 500 * (0.5 * x.sin()).exp()
    model = SVGP(1, likelihood="poisson", num_inducing=10)
    posterior = quiet_fit(
        model, BaselineGuide(model, restarts=1), (x, torch.poisson(rate)), epochs=200, seed=0
    )
    assert (posterior.predict(x).mean[:, 0] / rate).log().abs().mean() < 0.03


@pytest.mark.parametrize("options", [{"likelihood": "poisson"}, {"likelihood": "categorical"}])
def test_the_exact_gp_names_the_model_for_other_likelihoods(options):
    with pytest.raises(ValueError, match="SVGP takes any likelihood"):
        ExactGP(2, **options)


ON_A_NETWORK = {
    "spectral": (
        lambda net: SpectralGP(3, 3, net=net, likelihood="categorical", num_data=24),
        FactorisedGuide,
    ),
    "svgp": (
        lambda net: SVGP(3, 3, net=net, likelihood="categorical", num_inducing=8, num_data=24),
        BaselineGuide,
    ),
}


@pytest.mark.parametrize("name", ON_A_NETWORK)
def test_stock_svi_trains_a_copy_of_the_network_in_one_pass_a_step(name):
    (x, y), net = images(), convnet()
    before = copy.deepcopy(net.state_dict())
    model = ON_A_NETWORK[name][0](net)
    guide = ON_A_NETWORK[name][1](model)
    guide.start(x, y)
    passes = []
    model.net.register_forward_hook(lambda _, inputs, output: passes.append(output.dtype))
    svi = SVI(model, guide, Adam({"lr": 0.03}), Trace_ELBO())
    for _ in range(80):
        svi.step(x, y)
    posterior = Posterior(model, guide)
    assert scores.error(posterior.predict(x, 200), y) < 0.1
    assert passes == [torch.float32] * 81
    torch.testing.assert_close(net.state_dict(), before)
    assert posterior.fit_novelty(x).predict(x[:2]).novelty.shape == (2,)


def test_each_layers_spectral_norm_is_bounded_by_3_or_by_its_first():
    net = nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, 2))
    net[2].weight.data.mul_(20)
    first = torch.linalg.matrix_norm(net[2].weight, 2).item()
    model, (x, y) = SpectralGP(2, net=net, num_data=24), table()
    for layer in (model.net[0], model.net[2]):
        layer.weight.data.mul_(50)
    model.embed(x, y)
    norms = [torch.linalg.matrix_norm(layer.weight, 2).item() for layer in (model.net[0], model.net[2])]
    assert norms == pytest.approx([3, first], rel=0.01)


@pytest.mark.parametrize("make", [VSSGPGuide, FactorisedGuide])
def test_a_regressor_on_a_network_is_unsure_far_away(make):
    x = torch.linspace(-2, 2, 80)[:, None]
    y = (3 * x).sin() + 0.1 * torch.randn_like(x)
    model = SpectralGP(2, net=MLP(1, 2, widths=[20]), num_features=20)
    posterior = quiet_fit(model, make(model), (x, y), epochs=100, seed=0)
    assert scores.rmse(posterior.predict(x), y) < 0.15
    near, far = posterior.predict([[0.0], [8.0]]).epistemic_std
    assert far > 10 * near


def test_a_network_of_the_wrong_width_is_named():
    model, (x, y) = SpectralGP(5, 3, net=convnet(), likelihood="categorical"), images()
    with pytest.raises(ValueError, match=r"5 input.*shape \[3\].*nn.Linear"):
        quiet_fit(model, FactorisedGuide(model), (x, y))


@pytest.mark.parametrize("by", ["copies", "weights"])
def test_copies_of_the_rows_do_not_hide_the_noise(by):
    x = 6 * torch.rand(30, 1)
    y = x.sin() + 0.3 * torch.randn(30, 1)
    model = ExactGP(1)
    data, weights = (
        ((x.repeat(3, 1), y.repeat(3, 1)), None) if by == "copies" else ((x, y), torch.full([30], 3))
    )
    posterior = quiet_fit(model, BaselineGuide(model, restarts=1), data, sample_weight=weights, seed=0)
    assert posterior.model.likelihood.noise.item() == pytest.approx(
        exact(x, y).model.likelihood.noise.item(), rel=0.01
    )
    assert 0.2 < posterior.model.particle_noise().median() < 0.45


def test_rows_that_are_equal_by_chance_all_count():
    x = torch.randint(6, (150, 1)).double()
    y = (x > 2).double() + (torch.rand(150, 1) < 0.1)
    assert exact(x, y, average=False).model.likelihood.noise.item() == pytest.approx(
        (y - 1.0 * (x > 2)).std().item(), rel=0.05
    )
