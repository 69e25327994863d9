"""The state-space GP against a dense one, its sampler against a closed form, and finding the structure."""

import numpy as np
import pyro
import pytest
import scipy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.infer import Predictive
from scipy.stats import multivariate_normal

from pyrobcnn import Posterior
from pyrobcnn.guides.importance import adapted_bank, effective_size, empirical_prior
from pyrobcnn.guides.series import SeriesGuide
from pyrobcnn.models.series import calendar, censoring, kalman, prior
from pyrobcnn.models.series.comovement import find_loadings
from pyrobcnn.models.series.evidence import evidence, log_likelihood
from pyrobcnn.models.series.model import SeriesGP
from pyrobcnn.models.series.seasons import Season, find_seasons
from pyrobcnn.models.series.state_space import Particles
from pyrobcnn.models.series.structure import Clock, Structure
from pyrobcnn.seeding import Stream
from tests.cases import assert_gaussian, assert_same_moments

ASKED = np.isin(np.arange(30), [3, 10, 11, 26, 27, 28, 29])


def dense_case(seed):
    """A series with uneven times, ties and a jump, for the filter, and its kernel written out."""
    rng = np.random.default_rng(seed)
    time = np.sort(rng.integers(0, 40, 30) / 2)
    t = time - time[0]
    design = np.column_stack([np.ones(30), np.zeros(30), rng.normal(size=(30, 3))])
    variance, rate, level = rng.random(5), rng.random(5), rng.random()
    rate[0], rate[1] = 0, (0.05 + rate[1]) * (seed % 2)
    slope = 2 * rate[1] * variance[1] if seed % 2 else rng.random() / 10
    low, high = np.minimum.outer(t, t), np.maximum.outer(t, t)
    if r := rate[1]:
        trend = variance[1] / r**2 * (2 * r * low - 1 + np.exp(-r * low) + np.exp(-r * high))
        trend -= variance[1] / r**2 * np.exp(-r * (high - low))
    else:
        trend = variance[1] * np.outer(t, t) + slope * low**2 * (3 * high - low) / 6
    after = np.arange(30) >= 15
    kernel = variance[0] + level * low + trend + 4 * np.outer(after, after)
    for v, r, h in zip(variance[2:], rate[2:], design.T[2:], strict=True):
        kernel += v * np.outer(h, h) * np.exp(-r * (high - low))

    y, noise = rng.normal(size=30), 0.05 + rng.random(30)
    dynamics = kalman.Dynamics(
        *(torch.tensor(v).double()[None, ..., None] for v in (variance, rate, level, slope))
    )
    rows = kalman.Observations(
        np.diff(t, prepend=0)[:, None],
        torch.tensor(4.0 * (np.arange(30) == 15))[:, None, None],
        torch.tensor(design)[:, None],
        torch.tensor(y)[:, None, None, None],
        torch.tensor(np.where(ASKED, np.inf, noise))[:, None, None],
    )
    gram = (kernel + np.diag(noise))[~ASKED][:, ~ASKED]
    gain = np.linalg.solve(gram, kernel[~ASKED]).T
    return dynamics, rows, gram, y[~ASKED], gain @ y[~ASKED], kernel - gain @ kernel[~ASKED]


def part(rows, some):
    return kalman.Observations(*(field[some] for field in rows))


@settings(max_examples=12)
@given(st.integers(0, 999))
def test_the_filter_smoother_and_forecast_are_the_dense_gps(seed):
    dynamics, rows, gram, y, mean, covariance = dense_case(seed)
    squares, log_determinant = kalman.sums_of_squares(
        dynamics, rows, torch.tensor(1.0 * ~ASKED)[:, None, None]
    )
    found = -(squares + log_determinant + len(y) * np.log(2 * np.pi)).item() / 2
    assert found == pytest.approx(multivariate_normal(cov=gram).logpdf(y))

    smoothed = kalman.Smoothed(*(values.flatten().numpy() for values in kalman.smoothed(dynamics, rows)))
    np.testing.assert_allclose([smoothed.mean, smoothed.variance], [mean, np.diag(covariance)], atol=1e-6)
    inverse = np.linalg.inv(gram)
    many = torch.randn(30, 1, 40, 1, dtype=torch.float64)  # more vectors than rows take another route
    counted = torch.tensor(1.0 * ~ASKED)[:, None, None].expand(-1, 1, 40)
    squares, _ = kalman.sums_of_squares(dynamics, rows._replace(y=many), counted)
    vectors = many.flatten(1).numpy()[~ASKED]
    np.testing.assert_allclose(squares.flatten(), np.diag(vectors.T @ inverse @ vectors))
    np.testing.assert_allclose(smoothed.outlier[~ASKED], inverse @ y / np.sqrt(np.diag(inverse)), atol=1e-6)
    step = (np.arange(30) >= 20)[~ASKED]
    assert smoothed.shift[20] == pytest.approx(step @ inverse @ y / np.sqrt(step @ inverse @ step), abs=1e-6)

    ahead = kalman.forecast(
        dynamics, part(rows, slice(26, None)), kalman.last_state(dynamics, part(rows, slice(26)))
    )
    np.testing.assert_allclose(
        torch.stack(ahead).flatten(1), [mean[26:], np.diag(covariance)[26:]], atol=1e-6
    )


@pytest.mark.parametrize("seed", range(2))
def test_paths_have_the_dense_gps_mean_and_covariance(seed):
    dynamics, rows, _, _, mean, covariance = dense_case(seed)
    standard = torch.randn(30, 1, 4000, 1, dtype=torch.float64)
    paths = kalman.simulate_smoothed(dynamics, rows, standard).flatten(1).T
    assert_gaussian(paths[:, ASKED], mean[ASKED], covariance[ASKED][:, ASKED])
    start = kalman.last_state(dynamics, part(rows, slice(26)))
    paths = kalman.simulate(dynamics, part(rows, slice(26, None)), standard[26:], start).flatten(1).T
    assert_gaussian(paths, mean[26:], covariance[26:, 26:])


def test_ranges_give_a_constant_level_the_posterior_that_quadrature_does():
    counts = np.array([0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 2.0])
    lower, upper = np.where(counts, counts - 0.5, -np.inf), counts + 0.5
    grid = np.linspace(-12, 6, 4001)[:, None]
    density = scipy.stats.norm.pdf(grid[:, 0], 0, 3) * np.prod(
        scipy.special.ndtr(upper - grid) - scipy.special.ndtr(lower - grid), 1
    )
    mean = np.average(grid[:, 0], weights=density)
    variance = np.average((grid[:, 0] - mean) ** 2, weights=density)

    zeros, ones = torch.zeros(1, 2, 1).double(), torch.ones(12, 1, 1).double()
    dynamics = kalman.Dynamics(torch.tensor([[[9.0], [0]]]).double(), zeros, zeros[:, 0], zeros[:, 0])
    ends = [torch.tensor(end).view(12, 1, 1, 1) for end in (lower, upper)]
    rows = kalman.Observations(np.ones((12, 1)), 0 * ones, ones * torch.tensor([1, 0]), ends[0], ones)
    state = kalman.last_state(dynamics, censoring.propagated(dynamics, rows, ends[1]))
    assert state.mean[0, 0].item() == pytest.approx(mean, abs=0.02)
    assert state.covariance[0, 0, 0].item() == pytest.approx(variance, rel=0.05)
    log_mass = np.log(density.sum() * 18 / 4000)
    assert censoring.filtered(dynamics, rows, ends[1])[1].item() == pytest.approx(log_mass, abs=0.7)


def started(lengths=(30, 22, 30, 14), gappy=2):
    """Series that start and end at different times, one of which has gaps."""
    rng = np.random.default_rng(0)
    parts = []
    for code, length in enumerate(lengths):
        t = 3 * code + np.sort(rng.permutation(length + 6 * (code == gappy))[:length])
        y = 10**code * (5 + np.sin(t * np.pi / 4) + t / 20 + 0.1 * rng.normal(size=length))
        parts.append(np.column_stack([t, np.full(length, code), y]))
    table = torch.tensor(np.vstack(parts))
    model = SeriesGP(2, time=0, keys=[1], structure=Structure(Clock(1.0), [Season(8.0, [1, 2])], [], 1))
    model.start(table[:, :2], table[:, 2])
    return model, table


def test_series_that_share_a_filter_get_the_evidence_of_their_own_likelihoods():
    model, table = started()
    model.space.panel.is_shift[40] = True
    loc, scale = torch.from_numpy(model.space.population.hyper[0, 0])
    bank = loc + scale * torch.randn(3, len(loc))
    together = evidence(model.space, np.arange(4), bank).log_evidence

    # One series' likelihood, run forwards alone, with its scale integrated out on a grid.
    for code in (1, 2):
        alone = SeriesGP(2, time=0, structure=model.structure)
        alone.start(*table[table[:, 1] == code].split(2, 1))
        alone.space.population.span = model.space.population.span
        alone.space.panel.is_shift[10] = code == 1
        variance = torch.linspace(-16, 4, 200).double().exp().view(-1, 1, 1, 1).expand(-1, 3, 3, 1)
        warp = torch.arange(3).view(3, 1, 1).expand_as(variance)
        particles = Particles.of_draws(bank[:, None].expand(200, 3, -1, -1, -1), variance, warp)
        degrees, guess = alone.space.population.scale[0]
        rate = degrees * guess**2 / (2 * prior.step_variance(bank))
        log_prior = pyro.distributions.InverseGamma(degrees / 2, rate).log_prob(variance[..., 0])
        joint = log_likelihood(alone.space, particles, bank.device).view(200, 3, 3) + log_prior
        difference = (joint + variance[..., 0].log()).logsumexp(0) - together[code]
        assert difference.max() - difference.min() < 0.01
        assert together[code].std() > 1


def test_the_bank_finds_conjugate_posteriors_and_their_shared_prior():
    y, noise = torch.tensor([2.0, -1.0, 0.5]).double(), torch.tensor([0.02, 0.3, 2.0]).double()

    def scores(points):
        return torch.distributions.Normal(y, noise).log_prob(points).sum(1)[None]

    bank = adapted_bank(scores, 3, 6, 12, Stream(0))
    log_weights = (scores(bank.points) + bank.log_ratios())[0]
    shrink, size = 1 / (1 + noise**2), effective_size(log_weights)
    assert size > 40
    errors = (log_weights.softmax(0) @ bank.points - shrink * y) / (noise * shrink.sqrt())
    assert errors.abs().max() < 4 / size.sqrt()
    exact = torch.distributions.Normal(0, (1 + noise**2).sqrt()).log_prob(y).sum()
    assert (log_weights.logsumexp(0) - np.log(len(log_weights)) - exact).abs() < 4 / size.sqrt()

    many = 1 + 0.5 * torch.randn(300, 1, 1).double()
    bank = adapted_bank(lambda points: -((points - many)[..., 0] ** 2) / 0.02, 1, 3, 3, Stream(0))
    loc, scale = empirical_prior(bank, -((bank.points - many)[..., 0] ** 2) / 0.02, 0.0)
    assert (loc.item(), scale.item()) == pytest.approx((1, 0.49), abs=4 * 0.5 / 300**0.5)


def test_stock_pyro_agrees_and_a_row_does_not_depend_on_its_batch():
    model, table = started()
    guide = SeriesGuide(model)
    guide.learn(0)
    new = torch.tensor([[36.0, 0], [12.3, 0], [-2, 0], [30, 1], [45, 2], [20, 3]]).double()
    together = Posterior(model, guide).predict(new)
    alone = [Posterior(model, guide).predict(row[None]) for row in new]
    torch.testing.assert_close(together.tensors(), together.join(alone).tensors(), rtol=1e-5, atol=0)
    truth = 10 ** new[:, 1:] * (5 + (new[:, :1] * torch.pi / 4).sin() + new[:, :1] / 20)
    assert ((together.mean - truth).abs() < 3.5 * together.epistemic_std).all()
    assert (together.epistemic_std < together.std).all()
    drawn = Predictive(model, guide=guide, num_samples=2000, parallel=True)(new)["y"]
    assert_same_moments(drawn, Posterior(model, guide).sample(new, 2000))
    errors = (drawn.mean(0) - together.mean) / together.std
    assert errors.abs().max() < 4.5 / 2000**0.5

    trace = pyro.poutine.trace(guide).get_trace(table[:, :2])
    scored = pyro.poutine.trace(pyro.poutine.replay(model, trace)).get_trace(table[:, :2], table[:, 2])
    assert scored.log_prob_sum().isfinite()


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
        found = find_seasons(t[some], y[some], np.empty((some.sum(), 0)), [Season(168, [])])
        assert len(found) == len(periods)
        waves = np.array([season.period / harmonic for season in found for harmonic in season.harmonics])
        assert all(np.abs(waves / p * harmonic - 1).min() < 0.003 for p in periods for harmonic in (1, 2))


@pytest.mark.parametrize("day", [0, 14, -1])
def test_months_are_even_steps_whichever_day_stands_for_them(day):
    months = np.delete(np.arange(120), [5, 6, 50])
    days = (months + (day < 0)).astype("datetime64[M]").astype("datetime64[D]").astype(float) + day
    assert (Clock.of(days, 0 * months, is_date=True).steps(days) == months).all()
    assert Clock.of(28.0 * months, 0 * months, is_date=True) == Clock(28.0)


def test_special_days_are_found_and_one_wild_reading_makes_none():
    dates = np.arange("2019-01-01", "2023-01-01", dtype="datetime64[D]")
    days = dates.astype(float)
    noises = np.random.default_rng(1).standard_t(5, (20, len(days)))
    noises[:, 400] = 1000
    plain = [noise for noise in noises if not calendar.find_special_days(days, noise)]
    assert len(plain) >= 14  # three standard errors below nine in ten
    noise = plain[0]
    is_last = (dates + 1).astype("datetime64[M]") > dates.astype("datetime64[M]")
    thanksgiving = np.array(["2019-11-28", "2020-11-26", "2021-11-25", "2022-11-24"], "datetime64[D]")
    marks = np.column_stack([is_last, np.isin(dates, thanksgiving)])
    found = calendar.find_special_days(days, noise + marks @ [6, -15])
    np.testing.assert_array_equal(calendar.marked(found, days), marks)


@pytest.mark.parametrize("correlation", [0, 0.4])
def test_loadings_give_the_variance_of_a_total(correlation):
    rng = np.random.default_rng(0)
    table = correlation**0.5 * rng.normal(size=(120, 1)) + (1 - correlation) ** 0.5 * rng.normal(
        size=(120, 30)
    )
    times, owners = np.nonzero(rng.random(table.shape) < 0.8)
    _, loadings = find_loadings(times, owners, table[times, owners], 30)
    variance = np.square(loadings.sum(0)).sum() + (1 - np.square(loadings).sum(1)).sum()
    assert variance == pytest.approx(30 + 30 * 29 * correlation, rel=3 * (2 / 120) ** 0.5)
