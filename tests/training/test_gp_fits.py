"""Faults that users of GP libraries report."""

import math
from functools import partial

import pytest
import torch

from pyrobcnn import Posterior
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import BaselineGuide, FactorisedGuide, VSSGPGuide
from pyrobcnn.models import SGPR, ExactGP, SpectralGP
from pyrobcnn.models.gp.periodogram import find_peaks
from tests.cases import assert_same_mean, assert_same_state, quiet_fit

METHODS = {
    "exact": (lambda: ExactGP(1), BaselineGuide, 2),
    "sgpr": (lambda: SGPR(1, num_inducing=8), BaselineGuide, 2),
    "vssgp": (lambda: SpectralGP(1, num_features=15), VSSGPGuide, 3),
    "vssgp alone": (lambda: SpectralGP(1, num_features=15), partial(VSSGPGuide, backstop=False), 3),
    "ssgp": (
        lambda: SpectralGP(1, num_features=15),
        lambda m, **o: VSSGPGuide(m, frequencies="point", **o),
        3,
    ),
    "rff": (
        lambda: SpectralGP(1, num_features=200),
        lambda m, **o: VSSGPGuide(m, frequencies="fixed", **o),
        2,
    ),
    "fvssgp": (lambda: SpectralGP(1, num_features=15), FactorisedGuide, 150),
}


def fitted(method, x, y, restarts=1, **options):
    make_model, make_guide, epochs = METHODS[method]
    model = make_model()
    return quiet_fit(
        model, make_guide(model, restarts=restarts), (x, y), **{"epochs": epochs, "seed": 0} | options
    )


def sine(rows=80, noise=0.1):
    x = torch.linspace(-3, 3, rows, dtype=torch.float64)
    return x, (1.5 * x).sin() + noise * torch.randn_like(x)


@pytest.mark.parametrize("method", METHODS)
def test_easy_data_is_fitted_in_any_units(method):
    x, y = sine()
    plain, moved = (
        fitted(method, x, y).predict(x),
        fitted(method, 1e9 + 1e3 * x, 1e-4 * y - 7).predict(1e9 + 1e3 * x),
    )
    assert scores.rmse(plain, y) ** 2 < 0.05 * y.var()
    torch.testing.assert_close(
        [1e4 * (moved.mean + 7), 1e4 * moved.std], [plain.mean, plain.std], atol=0.03, rtol=0
    )


@pytest.mark.filterwarnings("ignore:A not p.d.")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("target", [torch.sin, torch.ones_like])
def test_repeated_rows_and_exact_targets_give_finite_positive_variances(method, target):
    x = torch.linspace(-2, 2, 12).repeat(5)
    prediction = fitted(method, x, target(x)).predict(torch.cat([x, x + 0.1]))
    assert (prediction.std.isfinite() & (prediction.std > 0)).all()
    assert (prediction.mean[:60, 0] - target(x)).abs().max() < 0.1


def test_the_spread_in_a_gap_against_the_exact_gps():
    """Fixed features come nearer to it than learned frequencies do, which is why those have a backstop."""
    x = torch.cat([torch.linspace(-4, -1, 40), torch.linspace(1, 4, 40)]).double()
    covariance = torch.exp(-0.5 * ((x[:, None] - x) / 0.5) ** 2) + 0.01 * torch.eye(80)
    y = torch.linalg.cholesky(covariance) @ torch.randn(80).double()

    def spread(model, guide):
        guide.start(x, y)
        return Posterior(model, guide).predict([0.0, 2.5]).epistemic_std[:, 0]

    known = {"lengthscale": 0.5, "noise": 0.1}
    exact = spread(model := ExactGP(1, **known), BaselineGuide(model))
    assert exact[0] > 5 * exact[1]
    few, many = (
        torch.stack(
            [
                spread(m := SpectralGP(1, num_features=k, **known), VSSGPGuide(m, frequencies="fixed"))
                for _ in range(12)
            ]
        )
        for k in (200, 1000)
    )
    # K random features fall short by a multiple of 1/K, which this sum of two values of K cancels.
    assert_same_mean((5 * many - few) / 4, exact.expand(2, 2))
    learned = torch.stack(
        [fitted("vssgp alone", x, y, seed=seed).predict([0.0]).epistemic_std[0, 0] for seed in range(4)]
    )
    assert learned.min() > 0
    assert few[:, 0].mean() - learned.mean() > 4.5 * (few[:, 0].var() / 12 + learned.var() / 4).sqrt()


@pytest.mark.parametrize("seed", range(5))
def test_two_periods_are_found_from_irregular_times(seed):
    torch.manual_seed(seed)
    t = 100 * torch.rand(150, dtype=torch.float64)
    y = (2 * math.pi * t / 7).sin() + 0.6 * (2 * math.pi * t / 2.3).cos() + 0.02 * t + 0.2 * torch.randn(150)
    model = SpectralGP(1, num_features=5, kernel="spectral_mixture")
    posterior = quiet_fit(model, VSSGPGuide(model, restarts=1), (t, y), epochs=2, seed=seed)
    assert model.period[1:, 0].tolist() == pytest.approx([7, 2.3], rel=0.02)
    assert scores.rmse(posterior.predict(t), y) < 0.25


def test_the_periodogram_finds_which_input_is_periodic():
    x = torch.randn(300, 3).double()
    (peak,) = find_peaks(x.numpy(), (2 * x[:, 0] + (9 * x[:, 1]).sin()).numpy(), 1)
    assert peak == (1, pytest.approx(9, rel=0.01), pytest.approx(0.5, rel=0.15))


def test_restarts_rescue_a_start_that_sees_only_noise():
    x = torch.linspace(0, 1, 120)
    y = (70 * x).sin() + 0.1 * torch.randn(120)
    single, several = (fitted("vssgp alone", x, y, restarts).history.loss[-1] for restarts in (1, None))
    assert several < single - 0.5


def test_the_factorised_guide_classifies():
    x = torch.randn(400, 2)
    y = (x.square().sum(1) > 1.4).long()
    model = SpectralGP(2, 2, num_features=20, likelihood="categorical")
    posterior = quiet_fit(model, FactorisedGuide(model, restarts=1), (x[:300], y[:300]), epochs=150, seed=0)
    assert scores.error(posterior.predict(x[300:]), y[300:]) < 0.08


@pytest.mark.parametrize("method", ["exact", "vssgp"])
def test_lbfgs_resumes_exactly(method, tmp_path):
    x, y = sine(30)
    fitted(method, x, y, epochs=1, checkpoint=tmp_path / "c")
    assert_same_state(
        fitted(method, x, y, epochs=2, checkpoint=tmp_path / "c"), fitted(method, x, y, epochs=2)
    )
