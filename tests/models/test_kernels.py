"""Users' kernels, the named ones, Matérn spectra and the spectral GP's trend."""

import copy

import gpytorch
import pytest
import torch
from gpytorch.kernels import LinearKernel, MaternKernel, PeriodicKernel, RBFKernel, RQKernel, ScaleKernel
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import multivariate_t

from pyrobcnn import BayesianRegressor, Posterior, load
from pyrobcnn.estimators.methods import KERNELS as OFFERED
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import BaselineGuide, VSSGPGuide
from pyrobcnn.models import SGPR, SVGP, ExactGP, SpectralGP
from pyrobcnn.models.gp.kernels import KERNELS
from pyrobcnn.models.gp.student_rows import StudentRows
from pyrobcnn.models.gp.trend import Trend
from pyrobcnn.training.elbo import elbo_terms
from tests.cases import assert_same_mean, quiet_fit, table


def own():
    return ScaleKernel(RQKernel()) + LinearKernel()


def started(model, x, y):
    guide = BaselineGuide(model)
    guide.start(x, y)
    return Posterior(model, guide)


def test_the_command_line_offers_every_kernel():
    assert sorted(OFFERED) == sorted(KERNELS)


def test_a_users_kernel_works_in_the_units_of_x():
    x, kernel = 100 + torch.arange(30.0).double()[:, None], PeriodicKernel().double()
    kernel.period_length, y, new = 12.0, torch.randn(30).double(), x[:5] + 40.5
    prediction = started(ExactGP(1, kernel=kernel, noise=0.5), x, y).predict(new)
    with torch.no_grad():
        variance = y.var(correction=0)
        cross, gram = (variance * kernel(rows, x).to_dense() for rows in (new, x))
        solved = torch.linalg.solve(gram + 0.25 * torch.eye(30), cross.T).T
    torch.testing.assert_close(prediction.mean[:, 0], y.mean() + solved @ (y - y.mean()))
    torch.testing.assert_close(prediction.epistemic_std[:, 0] ** 2, variance - (solved * cross).sum(1))


@pytest.mark.parametrize(("kind", "scale"), [(ExactGP, 1), (ExactGP, 1000), (SGPR, 1000), (SVGP, 1000)])
def test_it_learns_at_any_scale_and_reloads_and_the_original_is_untouched(kind, scale, tmp_path):
    x, kernel = scale * torch.linspace(0, 10, 60).double(), own()
    y, before = (x / scale).sin() + x / scale / 2 + 0.05 * torch.randn(60), copy.deepcopy(kernel.state_dict())
    model = kind(1, kernel=kernel, **({} if kind is ExactGP else {"num_inducing": 15}))
    posterior = quiet_fit(
        model, BaselineGuide(model, restarts=3), (x, y), epochs=150 if kind is SVGP else 1, seed=0
    )
    assert scores.rmse(posterior.predict(x), y) < 0.15
    torch.testing.assert_close(kernel.state_dict(), before, rtol=0, atol=0)
    posterior.save(tmp_path / "m")
    torch.testing.assert_close(
        load(tmp_path / "m", kernel=own()).predict(x).tensors(), posterior.predict(x).tensors()
    )


def test_a_missing_or_different_kernel_is_named(tmp_path):
    x, y = table()
    BayesianRegressor("exact", kernel=MaternKernel(1.5), epochs=1, verbose=False).fit(x, y[:, 0]).save(
        tmp_path / "m"
    )
    for kernel in (None, MaternKernel(2.5), RBFKernel()):
        with pytest.raises(ValueError, match=r"MaternKernel\(1.5\).*kernel="):
            load(tmp_path / "m", kernel=kernel)
    with pytest.raises(TypeError, match="built GPyTorch kernel"):
        load(tmp_path / "m", kernel=MaternKernel)
    with pytest.raises(ValueError, match="built kernel"):
        ExactGP(2, kernel=RBFKernel)
    with pytest.raises(ValueError, match="use ExactGP"):
        SpectralGP(2, kernel=RBFKernel())
    with pytest.raises(ValueError, match="cannot take rows of 2"):
        ExactGP(2, kernel=RBFKernel(ard_num_dims=3))
    with pytest.raises(ValueError, match="one number for each pair"):
        ExactGP(2, kernel=RBFKernel(batch_shape=torch.Size([3])))


@pytest.mark.parametrize("kind", [ExactGP, SGPR, SVGP])
def test_a_kernels_prior_counts_once(kind):
    (x, y), prior, losses = table(), gpytorch.priors.GammaPrior(3.0, 6.0), []
    for kernel in (RBFKernel(), RBFKernel(lengthscale_prior=prior)):
        torch.manual_seed(0)
        posterior = started(kind(2, kernel=kernel, num_data=24), x, y[:, 0])
        losses.append(sum(elbo_terms(posterior.model, posterior.guide, x, y[:, 0])).item())
    assert losses[0] - losses[1] == pytest.approx(prior.log_prob(kernel.lengthscale).item(), abs=1e-4)


@pytest.mark.parametrize(
    ("kernel", "f"), [("periodic", lambda x: x.sin().exp()), ("linear", lambda x: 3 * x - 1)]
)
def test_a_named_kernel_carries_its_shape_on(kernel, f):
    x, model = 30 * torch.rand(80).double(), ExactGP(1, kernel=kernel)
    posterior = quiet_fit(model, BaselineGuide(model), (x, f(x) + 0.05 * torch.randn(80)), epochs=2, seed=0)
    assert scores.rmse(posterior.predict(x + 30), f(x + 30)) < 0.1


@pytest.mark.parametrize("kind", [ExactGP, SGPR, SVGP])
def test_a_prediction_factorises_once_and_a_move_empties_the_caches(kind, monkeypatch):
    (x, y), calls, cholesky = table(), [], torch.linalg.cholesky_ex
    posterior = started(kind(2, num_data=24), x, y[:, 0])
    expected = posterior.predict(x[:3]).mean
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda *a, **k: calls.append(1) or cholesky(*a, **k))
    posterior.predict(x[3:4])
    assert not calls
    posterior.model.float()
    torch.testing.assert_close(posterior.predict(x[:3]).mean, expected.float(), rtol=0.01, atol=0.01)


@pytest.mark.parametrize("df", [1, 3, 5])
def test_matern_features_approach_gpytorchs_kernel(df):
    model, x = (
        SpectralGP(2, num_features=10, kernel=f"matern{df}2", lengthscale=0.7),
        torch.randn(3, 2).double(),
    )
    f = model.outputs(x, {site: model.prior(site).sample([20_000]) for site in "wba"})[..., 0].detach()
    oracle = MaternKernel(df / 2).double()
    oracle.lengthscale = 0.7
    assert_same_mean(f[:, :, None] * f[:, None], oracle(x).to_dense().detach().expand(2, 3, 3))


@given(st.sampled_from([1, 3, 5]), st.floats(-3, 5), st.floats(-6, 1))
def test_the_students_density_and_its_mean_under_gaussians(df, log_loc, log_scale):
    torch.manual_seed(0)
    loc, scale = torch.randn(2, 3).double() * 2.7**log_loc, torch.rand(2, 3).double() * 2.7**log_scale
    prior, draws = StudentRows(df, loc), loc + scale * torch.randn(5000, 2, 3)
    assert prior.log_prob(loc).item() == pytest.approx(
        multivariate_t(torch.zeros(3), df=df).logpdf(loc).sum()
    )
    sampled = prior.log_prob(draws)
    assert abs(prior.expected_log_prob(loc, scale) - sampled.mean()) < 4.5 * sampled.std() / 5000**0.5 + 1e-3


def test_the_trend_has_the_covariances_of_wiener_processes_at_its_knots():
    trend = Trend().double()
    trend.log_variance.data.zero_()
    t = trend.knots[[50, 60, 70, 80]]
    _, level, slope = (
        (trend.features(t) * trend.amplitude(trend.log_variance))
        .detach()
        .tensor_split([2, 1 + trend.width // 2], 1)
    )
    low, high = torch.minimum(t[:, None], t), torch.maximum(t[:, None], t)
    torch.testing.assert_close(level @ level.T, low, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(slope @ slope.T, low**2 * (3 * high - low) / 6, rtol=0.01, atol=0)


def test_with_a_trend_vssgp_widens_and_covers_a_wandering_series():
    t = torch.arange(260.0).double()
    y = 0.3 * torch.randn(260).double().cumsum(0) + 2 * (t * torch.pi / 6).sin() + 0.1 * torch.randn(260)
    model = SpectralGP(1, num_features=4, kernel="spectral_mixture", num_components=1, trend=True)
    prediction = quiet_fit(
        model, VSSGPGuide(model, restarts=1), (t[:200], y[:200]), epochs=3, seed=0
    ).predict(t[200:])
    assert prediction.std[-1] > 3 * prediction.std[0]
    assert scores.coverage(prediction, y[200:]) > 0.8
