"""`sample`: whole functions and new targets, against closed forms and against `predict`."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from torch.utils.data import DataLoader, TensorDataset

from pyrobcnn import BayesianRegressor, Ensemble, Posterior, load
from pyrobcnn.guides import BaselineGuide, BernoulliGuide
from pyrobcnn.models import SGPR, SVGP, ExactGP
from tests.cases import assert_gaussian, assert_samples_agree, classifier, images, regressor, table


def started(model, x, y):
    guide = BaselineGuide(model, restarts=1)
    guide.start(x, y)
    return Posterior(model, guide)


def fitted(method, x, y, **options):
    epochs = 1 if method in ("exact", "series") else 20
    return (
        BayesianRegressor(method, epochs=epochs, random_state=0, verbose=False, **options)
        .fit(x, y)
        .posterior_
    )


@pytest.mark.parametrize("batch_size", [None, 2])
def test_the_exact_gp_draws_from_its_closed_form(batch_size):
    x, y = table()
    y, new = y[:, 0], x[0] + 0.4 * torch.arange(5.0)[:, None]
    posterior = started(ExactGP(2, kernel="squared_exponential", lengthscale=[1, 2], noise=0.5), x, y)
    alpha = (0.5 / y.std(correction=0).item()) ** 2
    oracle = GaussianProcessRegressor(RBF([1, 2]), alpha=alpha, optimizer=None, normalize_y=True).fit(x, y)
    mean, covariance = oracle.predict(new, return_cov=True)
    rows = new if batch_size is None else DataLoader(TensorDataset(new), batch_size)
    assert_gaussian(posterior.sample(rows, 4000, noise=False)[..., 0], mean, covariance)
    assert_gaussian(posterior.sample(rows, 4000)[..., 0], mean, covariance + 0.25 * np.eye(5))
    assert_gaussian(
        posterior.predict(rows, 4000, joint=True, return_samples=True).samples[..., 0], mean, covariance
    )


@pytest.mark.parametrize("kind", [SGPR, SVGP])
def test_a_sparse_gp_draws_smooth_functions_that_agree_with_its_marginals(kind):
    x, y = table()
    posterior = started(kind(2, 2, num_inducing=6), x, y)
    assert_samples_agree(posterior, x[:2] + 1)
    neighbours = posterior.sample(torch.stack([x[0], x[0] + 1e-4]) + 1, 50, noise=False)
    assert (neighbours.diff(dim=1).abs() < 0.05 * neighbours.std(0)[0]).all()


def test_a_years_total_has_the_spread_that_its_months_share():
    rng = np.random.default_rng(0)
    t = torch.arange(72.0).double()[:, None]
    posterior = fitted("series", t[:60], rng.normal(size=60).cumsum() + 0.1 * rng.normal(size=60))
    assert_samples_agree(posterior, torch.cat([t[60:62], t[71:], t[30:31] + 0.5]))
    # A random walk's next twelve values sum to a variance of 1² + ... + 12², where independent ones give 78.
    variance = posterior.sample(t[60:], 2000, seed=0).sum(1).var()
    assert 650 / 2.5 < variance < 650 * 2.5


@pytest.mark.filterwarnings("ignore::pyrobcnn.NoveltyWarning")
@pytest.mark.parametrize("kind", ["real", "skewed", "counts"])
def test_the_default_model_draws_in_the_users_units(kind):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.normal(size=80), "b": rng.normal(size=80)})
    signal = frame.a + 0.4 * rng.normal(size=80)
    y = {
        "real": 1e4 + 50 * signal,
        "skewed": 100 * np.exp(signal / 2),
        "counts": rng.poisson(np.exp(signal / 2)),
    }
    posterior = fitted("auto", frame, y[kind], widths=[8])
    rows = frame[:3].copy()
    rows.loc[2, "a"] = None
    assert_samples_agree(posterior, rows, is_warped=kind != "real")
    targets = posterior.sample(rows, 200)
    assert (targets >= 0).all()
    assert (targets == targets.round()).all() == (kind == "counts")


@pytest.mark.parametrize("calibration", [1.0, 1.5])
@pytest.mark.parametrize(
    ("likelihood", "outputs"),
    [("gaussian", 1), ("heteroscedastic", 2), ("poisson", 1), ("negative_binomial", 1)],
)
def test_each_likelihood_draws_with_its_calibration(likelihood, outputs, calibration):
    model, guide = regressor(lambda model: BernoulliGuide(model, 0.4), likelihood=likelihood, outputs=outputs)
    posterior = Posterior(model, guide)
    posterior.calibration = calibration
    assert_samples_agree(posterior, torch.tensor([[-2.0], [3.0]]))


def test_an_ensemble_draws_each_function_from_one_member_by_its_weight():
    x, y = table()
    members = [started(ExactGP(2, noise=0.5), x, y[:, 0] + shift) for shift in (0, 100)]
    ensemble = Ensemble(members, weights=[3, 1])
    ensemble.calibration = 1.3
    assert_samples_agree(ensemble, x[:2])
    is_second = ensemble.sample(x[:5], 400)[..., 0] > 50
    assert (is_second == is_second[:, :1]).all()
    assert is_second[:, 0].sum() == 100
    assert 0 < is_second[:100, 0].sum() < 100


def test_a_seed_repeats_the_draws_from_a_file_too_and_leaves_torchs_stream_alone(tmp_path):
    posterior, x = Posterior(*regressor()), torch.randn(4, 1)
    posterior.save(tmp_path / "m")
    loaded, state = load(tmp_path / "m"), torch.get_rng_state()
    assert torch.equal(posterior.sample(x, 5, seed=1), loaded.sample(x, 5, seed=1))
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(posterior.sample(x, 5), posterior.sample(x, 5))


def test_a_classifier_draws_labels_or_probabilities():
    posterior, x = Posterior(*classifier()), images(4)[0]
    labels = posterior.sample(x, 7)
    assert (labels.shape, labels.dtype) == ((7, 4), torch.long)
    assert posterior.sample(x, 7, noise=False).shape == (7, 4, 3)
    with pytest.raises(ValueError, match="num_samples"):
        posterior.sample(x, 0)


@pytest.mark.parametrize("make", [ExactGP, partial(SGPR, num_inducing=8), partial(SVGP, num_inducing=8)])
def test_the_gradient_of_a_baselines_draw_is_the_slope_of_its_curve(make):
    x = torch.linspace(0, 6, 12).double()[:, None]
    posterior = started(make(1, kernel="squared_exponential", lengthscale=1.0, noise=0.3), x, x.sin())
    grid = torch.linspace(0.5, 7.5, 101).double()[:, None].requires_grad_()
    curve = posterior.sample(grid, 2, noise=False, seed=0)[0, :, 0]
    (gradient,) = torch.autograd.grad(curve.sum(), grid)
    slopes = (curve[2:] - curve[:-2]) / 0.14
    torch.testing.assert_close(gradient[1:-1, 0], slopes.detach(), rtol=0, atol=0.03)


@pytest.mark.filterwarnings("ignore::pyrobcnn.NoveltyWarning")
def test_many_rows_with_empty_cells_are_drawn_a_few_imputations_at_a_time(monkeypatch):
    x, y = table()
    frame = pd.DataFrame(x.numpy(), columns=["a", "b"])
    posterior, sizes = fitted("exact", frame, y[:, 0]), []
    sample_f = posterior.model.sample_f
    monkeypatch.setattr(
        posterior.model, "sample_f", lambda x, *rest: sizes.append(len(x)) or sample_f(x, *rest)
    )
    monkeypatch.setattr("pyrobcnn.prediction.blocks._SAMPLED_IMPUTATIONS", 8)
    rows = frame[:3].copy()
    rows.loc[1:, "a"] = None
    assert_samples_agree(posterior, rows)
    assert max(sizes) == 1 + 8
