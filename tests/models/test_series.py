"""The state-space GP against a dense one, its particles against a closed form, and finding seasons."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import Predictive
from scipy.stats import multivariate_normal

from pyrobcnn import Posterior
from pyrobcnn.guides.series import SeriesGuide
from pyrobcnn.guides.tempering import tempered
from pyrobcnn.models.series import kalman
from pyrobcnn.models.series.model import SeriesGP
from pyrobcnn.models.series.seasons import find_seasons, usual_step
from tests.cases import assert_gaussian, assert_same_moments


def dense(dynamics, time, design, start):
    """The kernel, written out, for the first set of hyperparameters."""
    (variance, rate), t = (part[:, 0] for part in dynamics[:2]), time - start
    low, high = np.minimum.outer(t, t), np.maximum.outer(t, t)
    trend = variance[0] + variance[1] * np.outer(t, t) + dynamics.level[0] * low
    trend = trend + dynamics.slope[0] * low**2 * (3 * high - low) / 6
    parts = zip(variance[2:], rate[2:], design.T[2:], strict=True)
    return trend + sum(v * np.outer(h, h) * np.exp(-r * (high - low)) for v, r, h in parts)


def dense_case(seed):
    """A series, and by a dense solve the posterior at the rows that are asked about."""
    rng = np.random.default_rng(seed)
    time = np.sort(rng.integers(0, 40, 30) / 2)  # uneven, and with ties
    time[-4:] += 1
    design = np.column_stack([np.ones(30), np.zeros(30), rng.normal(size=(30, 3))])
    rates = np.vstack([np.zeros((2, 2)), rng.random((3, 2))])
    dynamics = kalman.Dynamics(rng.random((5, 2)), rates, rng.random(2), rng.random(2) / 10)
    y, noise = rng.normal(size=30), 0.05 + rng.random((30, 2))
    asked = np.isin(np.arange(30), [3, 10, 11, 26, 27, 28, 29])
    seen = kalman.Observations(time[~asked], design[~asked], y[~asked, None], noise[~asked])
    kernel = dense(dynamics, time, design, time[0])
    gram, cross = kernel[~asked][:, ~asked] + np.diag(noise[~asked, 0]), kernel[asked][:, ~asked]
    mean = cross @ np.linalg.solve(gram, y[~asked])
    covariance = kernel[asked][:, asked] - cross @ np.linalg.solve(gram, cross.T)
    every = kalman.Observations(time, design, np.where(asked, np.nan, y)[:, None], noise)
    return dynamics, seen, every, gram, mean, covariance


@given(st.integers(0, 999))
def test_the_filter_smoother_and_forecast_are_the_dense_gps(seed):
    dynamics, seen, every, gram, mean, covariance = dense_case(seed)
    variance = np.diag(covariance)
    evidence = multivariate_normal(cov=gram).logpdf(seen.y[:, 0])
    assert kalman.log_evidence(dynamics, seen)[0] == pytest.approx(evidence)
    np.testing.assert_allclose(
        np.array(kalman.smoothed(dynamics, every))[..., 0], [mean, variance], atol=1e-7
    )
    ahead = every.time[-4:] - seen.time[-1]
    found = kalman.forecast(dynamics, kalman.last_state(dynamics, seen), ahead, every.design[-4:])
    np.testing.assert_allclose(np.array(found)[..., 0], [mean[-4:], variance[-4:]], atol=1e-7)


@pytest.mark.parametrize("seed", range(3))
def test_paths_have_the_dense_gps_mean_and_covariance(seed):
    dynamics, seen, every, _, mean, covariance = dense_case(seed)
    copies, rng = np.zeros(4000, int), np.random.default_rng(seed)
    dynamics = kalman.Dynamics(*(part[..., copies] for part in dynamics))
    seen, every = (rows._replace(noise=rows.noise[:, copies]) for rows in (seen, every))
    assert_gaussian(kalman.simulate_smoothed(dynamics, every, rng).T, mean, covariance)
    ahead = every.time[-4:] - seen.time[-1]
    paths = kalman.simulate(dynamics, kalman.last_state(dynamics, seen), ahead, every.design[-4:], rng)
    assert_gaussian(paths.T, mean[-4:], covariance[-4:, -4:])


def test_tempering_finds_a_conjugate_posterior_and_its_evidence():
    y, noise = torch.tensor([2.0, -1.0, 0.5]).double(), torch.tensor([0.01, 0.3, 2.0]).double()
    likelihood = torch.distributions.Normal(y, noise)
    particles, log_evidence = tempered(
        lambda h: likelihood.log_prob(h).sum(1), torch.randn(4000, 3).double(), float
    )
    shrink = 1 / (1 + noise**2)
    assert_same_moments(particles[::10], shrink * y + noise * shrink.sqrt() * torch.randn(4000, 3))
    exact = torch.distributions.Normal(0, (1 + noise**2).sqrt()).log_prob(y).sum()
    assert log_evidence == pytest.approx(exact.item(), abs=0.2)


def test_stock_predictive_agrees_and_a_row_does_not_depend_on_its_batch():
    t = torch.arange(40.0).double()[:, None] / 10
    model = SeriesGP(1, time=0, step=0.1, seasons=[(8.0, [1, 2])])
    model.start(t, (t * 2.5 * torch.pi).sin() + t / 3 + 0.1 * torch.randn(40, 1))
    guide, new = SeriesGuide(model), torch.tensor([[5.0], [1.23], [-1.0], [0.0], [3.9]]).double()
    guide.learn(np.arange(40))
    together = Posterior(model, guide).predict(new)
    alone = [Posterior(model, guide).predict(row[None]) for row in new]
    torch.testing.assert_close(together.tensors(), together.join(alone).tensors())
    truth = (new * 2.5 * torch.pi).sin() + new / 3
    assert ((together.mean - truth).abs() < 3 * together.epistemic_std).all()
    assert (together.epistemic_std < together.std).all()
    drawn = Predictive(model, guide=guide, num_samples=3000, parallel=True)(new)["y"]
    assert_same_moments(drawn, together.mean + together.std * torch.randn(30000, 5, 1))


@pytest.mark.parametrize(
    ("periods", "count", "kept"),
    [([], 300, 1), ([12], 60, 1), ([17], 200, 0.6), ([9.4], 300, 1), ([24, 168], 700, 1)],
)
def test_seasons_are_found_on_a_wandering_level_and_none_is_made_up(periods, count, kept):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        t = np.arange(float(count))
        y = 0.3 * rng.normal(size=count).cumsum() + 0.05 * t + 0.5 * rng.normal(size=count)
        y += sum(2 * np.sin(2 * np.pi * t / p) + 2 * np.cos(4 * np.pi * t / p) for p in periods)
        some = rng.random(count) < kept
        found = find_seasons(t[some], y[some], np.empty((some.sum(), 0)), [168])
        assert len(found) == len(periods)
        waves = np.array([season.period / harmonic for season in found for harmonic in season.harmonics])
        assert all(np.abs(waves / p * harmonic - 1).min() < 0.003 for p in periods for harmonic in (1, 2))


def test_a_month_is_a_twelfth_of_a_year_despite_gaps():
    months = np.delete(np.arange(120), [5, 6, 50]).astype("datetime64[M]").astype("datetime64[D]")
    assert usual_step(months.astype(float)) == pytest.approx(365.25 / 12, rel=0.002)
