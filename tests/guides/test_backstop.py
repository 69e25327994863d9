"""The second GP that keeps the sparse-spectrum guides honest."""

import copy
from functools import cache, partial

import pytest
import torch
from pyro.infer import SVI, Predictive, TraceMeanField_ELBO
from pyro.optim import Adam

from pyrobcnn.evaluation import scores
from pyrobcnn.guides import BaselineGuide, FactorisedGuide, VSSGPGuide
from pyrobcnn.guides.backstop.sparse import Observed, SparseGP
from pyrobcnn.models import CategoricalLikelihood, ExactGP, GaussianLikelihood, SpectralGP
from pyrobcnn.models.gp.covariance import Covariance
from tests.cases import assert_gaussian, assert_same_mean, assert_samples_agree, quiet_fit


def curve(rows, near, far, seed=0):
    """sin 3x + 0.3x with noise 0.1, at that distance from 0 on either side."""
    generator = torch.Generator().manual_seed(seed)
    u = 2 * torch.rand(rows, generator=generator, dtype=torch.float64) - 1
    x = u.sign() * near + u * (far - near)
    return x, (3 * x).sin() + 0.3 * x + 0.1 * torch.randn(rows, generator=generator)


@cache
def on_the_curve(name):
    model = ExactGP(1) if name == "exact" else SpectralGP(1, num_features=20)
    guides = {
        "exact": BaselineGuide,
        "factorised": FactorisedGuide,
        "alone": partial(VSSGPGuide, backstop=False),
    }
    guide = guides.get(name, VSSGPGuide)(model, restarts=2 if name == "exact" else 1)
    return quiet_fit(model, guide, curve(100, 0.8, 2), epochs=100 if name == "factorised" else 3, seed=0)


@pytest.mark.parametrize("name", ["collapsed", "factorised"])
@pytest.mark.parametrize("region", [(0, 0.6), (2.3, 4)], ids=["gap", "beyond"])
def test_it_is_as_honest_as_the_exact_gp_away_from_the_data(name, region):
    x, y = curve(400, *region, seed=1)
    ours, exact = (scores.summary(on_the_curve(method).predict(x), y) for method in (name, "exact"))
    assert ours["coverage"] >= 0.9
    assert ours["log_likelihood"] > exact["log_likelihood"] - 0.2


def test_without_it_the_talks_method_is_sure_and_wrong_there():
    x, y = curve(400, 2.3, 4, seed=1)
    posterior = on_the_curve("alone")
    assert scores.summary(posterior.predict(x), y)["coverage"] < 0.8
    assert not posterior.guide.backstop_share(x).any()


def test_it_takes_over_where_the_bound_prefers_a_constant():
    x = torch.rand(460, 6)
    y = (3 * x).sin().sum(1)
    errors = []
    for model, make in ((SpectralGP(6), VSSGPGuide), (ExactGP(6), BaselineGuide)):
        posterior = quiet_fit(model, make(model), (x[:60], y[:60]), seed=0)
        errors.append(scores.rmse(posterior.predict(x[60:]), y[60:]))
    assert errors[0] < 1.5 * errors[1] < 0.2


def test_it_leaves_a_better_guide_alone_within_the_data(monkeypatch):
    monkeypatch.setattr("pyrobcnn.guides.backstop.fitting._MOST_POINTS", 6)
    x, y = curve(600, 0, 3)
    model = SpectralGP(1, num_features=30, lengthscale=0.5)
    posterior = quiet_fit(model, VSSGPGuide(model, restarts=1), (x, y), epochs=2, seed=0)
    guide = posterior.guide
    assert guide.backstop_share(x).median() == 0
    assert guide.backstop_share([40.0]) > 0.9
    assert_samples_agree(posterior, torch.tensor([1.0, 3.2, 40.0]))


@pytest.mark.parametrize("least_share", [0.0, 0.5])
def test_functions_and_predictive_have_the_blended_marginals(least_share):
    posterior = copy.deepcopy(on_the_curve("collapsed"))
    posterior.guide.backstop.least_share.fill_(least_share)
    x = torch.tensor([-1.5, 0.75, 2.1, 3.0])
    assert_samples_agree(posterior, x)
    prediction = posterior.predict(x)
    for parallel, count in ((True, 2000), (False, 60)):
        draws = Predictive(posterior.model, guide=posterior.guide, num_samples=count, parallel=parallel)(x)
        for site, spread in (("f", prediction.epistemic_std), ("y", prediction.std)):
            assert draws[site].shape == (count, 4, 1)
            assert_same_mean((draws[site] - prediction.mean) ** 2, spread.expand(2, -1, -1) ** 2)


@torch.no_grad()
def test_with_points_on_the_rows_it_is_the_exact_posterior():
    model = SpectralGP(2, 2, kernel="matern32")
    covariance = Covariance.of(model)
    x, targets = torch.randn(2, 9, 2).double()
    new = torch.randn(3, 2).double()
    data = Observed(x, targets, 0.1 + torch.rand(9, 2).double(), 1 + torch.rand(9).double())
    gp, *left_out = SparseGP.given(covariance, x, data, data.noise.T)

    def oracle(rows, at):
        inverse = (covariance(x[rows], x[rows])[0] + (data.noise[:, 1] / data.weights)[rows].diag()).inverse()
        cross = covariance(at, x[rows])[0]
        return cross @ inverse @ targets[rows, 1], covariance(at, at)[0] - cross @ inverse @ cross.T

    mean, joint = oracle(slice(None), new)
    torch.testing.assert_close([part[0, :, 1] for part in gp.moments(new)], [mean, joint.diag()])
    assert_gaussian(gp.deviations(new, 4000)[:, 0, :, 1], torch.zeros(3), joint)
    mean, variance = oracle(slice(1, None), x[:1])
    torch.testing.assert_close([part[0, 0, 1] for part in left_out], [mean[0], variance[0, 0]])


def test_it_holds_no_training_row():
    x, y = curve(100, 0.8, 2)
    posterior = on_the_curve("collapsed")
    rows = torch.cat([x, y, posterior.model.standardise(x)[:, 0], posterior.model.standard_targets(y)[:, 0]])
    held = torch.cat([values.flatten() for values in posterior.guide.backstop.buffers()])
    assert (held[:, None] - rows).abs().min() > 1e-9


def test_your_own_loop_trains_the_talks_method_until_you_finish_it():
    x, y = curve(100, 0.8, 2)
    posterior = copy.deepcopy(on_the_curve("factorised"))
    SVI(posterior.model, posterior.guide, Adam({}), TraceMeanField_ELBO()).step(x, y)
    assert posterior.guide.backstop_share([0.0]) == 0
    posterior.guide.finish([(x[:50], y[:50]), (x[50:], y[50:])])
    assert posterior.guide.backstop_share([0.0]) > 0.9


def test_rows_of_weight_0_are_ignored_and_a_fixed_noise_is_kept():
    x, y = curve(40, 0, 2)
    model = SpectralGP(1, num_features=10, likelihood=GaussianLikelihood(noise=0.3, learn=False))
    weights = (torch.arange(40) % 2).double()
    posterior = quiet_fit(
        model, VSSGPGuide(model, restarts=1), (x, y + 100 * (1 - weights)), sample_weight=weights, epochs=1
    )
    prediction = posterior.predict(x)
    assert scores.rmse(prediction, y) < 0.3
    torch.testing.assert_close(
        prediction.std**2 - prediction.epistemic_std**2, torch.full((40, 1), 0.09).double(), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("likelihood", ["student_t", "poisson", "binary"])
def test_it_widens_the_gap_under_any_likelihood(likelihood):
    x, f = curve(300, 0.8, 2)
    y = {"student_t": f, "poisson": torch.poisson(20 * f.exp()), "binary": torch.bernoulli((4 * f).sigmoid())}
    model = SpectralGP(1, num_features=15, likelihood=likelihood, lengthscale=0.5)
    posterior = quiet_fit(model, FactorisedGuide(model, restarts=1), (x, y[likelihood]), epochs=200, seed=0)
    at = torch.tensor([1.4, 0.0, 4.0])
    spread = posterior.predict(at, 500, return_samples=True).samples.std(0)[:, 0]
    assert spread[1:].min() > 2 * spread[0]


@pytest.mark.parametrize("make", [VSSGPGuide, FactorisedGuide])
def test_the_default_number_of_features_follows_the_rows_for_every_guide(make):
    x = torch.randn(4000, 2)
    model = SpectralGP(2)
    first, second = make(model, backstop=False, restarts=1), make(model, backstop=False, restarts=1)
    optimizer = torch.optim.Adam([*first.parameters(), *model.parameters()])
    posterior = quiet_fit(model, first, (x, x[:, 0]), epochs=1, optimizer=optimizer)
    assert posterior.model.num_features == len(first.q_features.w_loc) == 80
    quiet_fit(model, second, (x[:100], x[:100, 0]), epochs=1)
    assert len(second.q_features.w_loc) == 80


def test_classes_share_one_solve_and_ignored_labels_count_for_nothing():
    x = torch.randn(330, 2)
    y = (3 * (torch.atan2(*x.T) + torch.pi) / (2 * torch.pi)).long().clamp_max(2)
    model = SpectralGP(2, 3, num_features=2, likelihood=CategoricalLikelihood(ignore_index=-1))
    labels = y.masked_fill(torch.arange(330) >= 230, -1)
    posterior = quiet_fit(model, FactorisedGuide(model, restarts=1), (x, labels), epochs=1, seed=0)
    assert posterior.guide.backstop.basis.shape[:2] == (1, 1)
    assert scores.error(posterior.predict(x[230:]), y[230:]) < 0.1
    assert_samples_agree(posterior, torch.tensor([[0.0, 0.0], [0.02, 0.0]]))  # where every class has a chance


@pytest.mark.parametrize("rows", [1, 3, 5])
def test_a_handful_of_rows_do_not_prove_a_constant(rows):
    x, y = torch.arange(5.0)[:rows], torch.tensor([1.0, 3, 2, 5, 3])[:rows]
    model = SpectralGP(1, num_features=10)
    posterior = quiet_fit(model, VSSGPGuide(model, restarts=1), (x, y), epochs=2, seed=0)
    assert posterior.predict([1.5]).epistemic_std > 0.3
