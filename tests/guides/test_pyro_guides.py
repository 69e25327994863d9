"""Pyro's autoguides and NUTS draws, as posteriors."""

import copy
import pickle
from functools import partial

import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO, autoguide
from pyro.optim import Adam
from torch import nn

from pyrobcnn import Posterior, load
from pyrobcnn.guides import PointGuide
from pyrobcnn.models import MLP, BayesianNetwork, ExactGP, GaussianLikelihood, SpectralGP
from pyrobcnn.training.elbo import elbo_terms
from tests.cases import assert_same_mean, assert_same_moments, assert_same_state, quiet_fit, table

X = torch.randn(30, 2, generator=torch.Generator().manual_seed(0)) @ torch.tensor([[1.0, 0.9], [0.0, 0.4]])
Y = X @ torch.tensor([1.0, -1.0]) + torch.randn(30, generator=torch.Generator().manual_seed(1))
COVARIANCE = (X.T @ X + torch.eye(2)).inverse()


def linear():
    return BayesianNetwork(nn.Linear(2, 1, bias=False), GaussianLikelihood(noise=1.0, learn=False))


def small():
    return BayesianNetwork(MLP(2, widths=[3]), "gaussian")


def in_parts(model):
    guide = autoguide.AutoGuideList(model)
    guide.append(autoguide.AutoNormal(poutine.block(model, hide=["net.out.bias"])))
    guide.append(autoguide.AutoDelta(poutine.block(model, expose=["net.out.bias"])))
    return guide


DESCRIBED = [
    autoguide.AutoDelta,
    autoguide.AutoNormal,
    autoguide.AutoDiagonalNormal,
    autoguide.AutoMultivariateNormal,
    partial(autoguide.AutoLowRankMultivariateNormal, rank=2),
    autoguide.AutoNormalMessenger,
]
NEED_CODE = [autoguide.AutoIAFNormal, in_parts]


@pytest.mark.parametrize("make", DESCRIBED + NEED_CODE)
def test_an_autoguide_fits_predicts_resumes_copies_and_reloads(make, tmp_path):
    def run(epochs, **options):
        torch.manual_seed(0)
        model = small()
        guide = make(model)
        return guide, quiet_fit(model, guide, (X, Y), epochs=epochs, schedule="constant", seed=0, **options)

    run(2, checkpoint=tmp_path / "c")
    (guide, posterior), (_, resumed) = run(4), run(4, checkpoint=tmp_path / "c")
    assert_same_state(resumed, posterior)
    assert type(posterior.guide) is type(guide)
    assert guide.model is not None
    assert not pyro.get_param_store().keys()

    posterior.save(tmp_path / "m")
    if make in NEED_CODE:
        with pytest.raises(ValueError, match="guide=lambda model"):
            load(tmp_path / "m")
    expected = posterior.predict(X, 5, seed=0).tensors()
    others = [
        load(tmp_path / "m", guide=make),
        copy.deepcopy(posterior),
        pickle.loads(pickle.dumps(posterior)),
    ]
    for other in others:
        torch.testing.assert_close(other.predict(X, 5, seed=0).tensors(), expected, rtol=0, atol=0)
    torch.testing.assert_close(posterior.mean_network()(X), posterior.predict_at_mean(X).mean)

    with pyro.get_param_store().scope():
        oracle = Predictive(posterior.model, guide=posterior.guide, num_samples=60)(X[:2])["f"]
    assert_same_moments(posterior.predict(X[:2], 2000, return_samples=True).samples, oracle)


@pytest.mark.parametrize("make", [autoguide.AutoNormal, autoguide.AutoMultivariateNormal])
@pytest.mark.parametrize("make_model", [small, partial(SpectralGP, 2, num_features=3)])
def test_the_loss_of_fit_is_the_stock_loss_with_its_jacobians(make, make_model):
    model = make_model()
    model.num_data, guide = 30, make(model)
    family = Posterior(model, guide).family
    family.build()
    gaps = []
    for seed in range(30):  # one draw for both, so they differ only in how they estimate the entropy
        torch.manual_seed(seed)
        ours = sum(elbo_terms(model, family, X, Y))
        torch.manual_seed(seed)
        with pyro.get_param_store().scope():
            gaps.append((ours - Trace_ELBO().differentiable_loss(model, guide, X, Y)).item())
    assert_same_mean(torch.tensor(gaps), torch.zeros(2))
    assert torch.tensor(gaps).std() < 5  # that of a log-density in 13 dimensions is 2.5


def test_a_full_covariance_finds_the_conjugate_posterior():
    found = []
    for seed in range(4):
        model = linear()
        posterior = quiet_fit(
            model, autoguide.AutoMultivariateNormal(model), (X, Y), epochs=400, lr=0.05, seed=seed
        )
        p = posterior.predict(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), 4000)
        found.append(torch.cat([p.mean, p.epistemic_std])[:, 0])
    new = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    expected = torch.cat([new @ COVARIANCE @ X.T @ Y, (new @ COVARIANCE @ new.T).diag().sqrt()])
    assert_same_mean(
        torch.stack(found), expected.expand(2, 4), standard_errors=8
    )  # Student's t for four runs


def test_guides_of_one_kind_share_nothing_and_one_from_a_loop_of_your_own_carries_on():
    model = linear()
    model.num_data, guide = 30, autoguide.AutoDelta(model)
    with pyro.get_param_store().scope():
        svi = SVI(model, guide, Adam({"lr": 0.1}), Trace_ELBO())
        for _ in range(200):
            svi.step(X, Y)
        before = Posterior(model, guide).predict(X).mean
        quiet_fit(other := linear(), autoguide.AutoDelta(other), (X, -Y), epochs=20)
        torch.testing.assert_close(Posterior(model, guide).predict(X).mean, before)
    torch.testing.assert_close(before[:, 0], X @ COVARIANCE @ X.T @ Y, atol=1e-3, rtol=0)


def test_pyros_laplace_approximation_is_the_conjugate_posterior(tmp_path):
    model = linear()
    model.num_data, guide = 30, autoguide.AutoLaplaceApproximation(model)
    with pytest.raises(ValueError, match="laplace_approximation"):
        quiet_fit(model, guide, (X, Y))
    with pyro.get_param_store().scope():
        guide(X, Y)
        gaussian = guide.laplace_approximation(X, Y)
    Posterior(model, gaussian).save(tmp_path / "m")
    draws = (
        load(tmp_path / "m", net=linear().net)
        .predict(torch.eye(2), 4000, return_samples=True)
        .samples[..., 0]
    )
    assert_same_mean((draws - draws.mean(0)) ** 2, COVARIANCE.diag().expand(2, 2))


def test_an_autoguide_on_a_spectral_gp_takes_the_users_units():
    (x, y), model = table(100), SpectralGP(2, num_features=10)
    y = 1e4 + 100 * y[:, 0]
    p = quiet_fit(model, autoguide.AutoDelta(model), (x, y), epochs=150, lr=0.05).predict(x, 1)
    assert (p.mean[:, 0] - y).std() < 0.5 * y.std()


@pytest.mark.parametrize("make_model", [small, partial(SpectralGP, 2, num_features=3)])
def test_samples_predict_as_they_do_under_predictive(make_model, tmp_path, monkeypatch):
    monkeypatch.setattr("pyrobcnn.footprint._CPU_CHUNK", 20_000)
    model = make_model()
    samples = {site: torch.rand(120, *shape).to(model.anchor) for site, shape in model.latents().items()}
    oracle = Predictive(model, samples, parallel=True)(X)["f"]
    in_chains = {site: values.unflatten(0, (2, 60)) for site, values in samples.items()}
    Posterior.from_samples(model, in_chains).save(tmp_path / "m")
    posterior = load(tmp_path / "m")
    torch.testing.assert_close(posterior.predict(X, return_samples=True).samples, oracle)
    torch.testing.assert_close(posterior.predict(X, 40, return_samples=True).samples, oracle[::3])
    torch.testing.assert_close(posterior.predict(X, 500).mean, oracle.mean(0))
    assert_same_moments(
        Predictive(posterior.model, guide=posterior.guide, num_samples=500, parallel=True)(X[:2])["f"],
        oracle[:, :2],
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Posterior.from_samples(linear(), {}), "lack the site 'net.weight'"),
        (lambda: Posterior.from_samples(linear(), {"net.weight": torch.ones(5, 3)}), "must have shape"),
        (lambda: Posterior.from_samples(linear(), {"net.weight": torch.ones(5, 1, 2) / 0}), "infinite"),
        (lambda: Posterior(model := ExactGP(2), autoguide.AutoNormal(model)), "BaselineGuide"),
        (lambda: Posterior(model := ExactGP(2), PointGuide(model)), "guide for a BayesianNetwork"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
