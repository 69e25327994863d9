import pickle

import gpytorch
import pytest
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.optim import Adam
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, Matern

from pyrobcnn import Posterior, load
from pyrobcnn.guides import BaselineGuide
from pyrobcnn.models import SGPR, SVGP, ExactGP
from pyrobcnn.models.gp import factor
from pyrobcnn.models.gp.kernels import KERNELS
from pyrobcnn.training.elbo import elbo_terms
from tests.cases import assert_same_mean, quiet_fit, table

MODELS = {
    **{kernel: lambda kernel=kernel: ExactGP(2, 2, kernel=kernel, num_data=24) for kernel in KERNELS},
    "sgpr": lambda: SGPR(2, 2, num_inducing=8, linear_mean=True, num_data=24),
    "svgp": lambda: SVGP(2, 2, num_inducing=8, num_data=24),
}


def started(model, x, y):
    guide = BaselineGuide(model, restarts=1)
    guide.start(x, y)
    return Posterior(model, guide)


@pytest.mark.parametrize(
    ("name", "kernel"), [("squared_exponential", RBF([1, 2])), ("matern32", Matern([1, 2]))]
)
def test_the_exact_gp_is_exact_above_800_rows(name, kernel):
    x, y = table(900)
    y, new = y[:, 0], 1.5 * x[:7]
    posterior = started(ExactGP(2, kernel=name, lengthscale=[1, 2], noise=0.5, num_data=900), x, y)
    scale = y.std(correction=0).item()
    oracle = GaussianProcessRegressor(kernel, alpha=(0.5 / scale) ** 2, optimizer=None, normalize_y=True).fit(
        x, y
    )
    prediction = posterior.predict(new)
    expected = [torch.tensor(values)[:, None] for values in oracle.predict(new, return_std=True)]
    torch.testing.assert_close([prediction.mean, prediction.epistemic_std], expected)
    nll = elbo_terms(posterior.model, posterior.guide, x, y)[0].item()
    assert nll == pytest.approx(900 * torch.tensor(scale).log().item() - oracle.log_marginal_likelihood())


@pytest.mark.parametrize("name", ["matern12", "spectral_mixture", "linear"])
def test_the_factor_gives_gpytorchs_posterior_in_blocks_of_any_size(name, monkeypatch):
    monkeypatch.setattr(factor, "_BLOCK", 100)
    (x, y), model = table(), MODELS[name]()
    BaselineGuide(model, restarts=1).start(x, y, 0.5 + torch.arange(24) % 3)
    with model._exact_solves(training=False):
        for ours, gp in zip(model.posteriors(x[:5] + 1), model.gps, strict=True):
            theirs = gp(model.standardise(x[:5] + 1))
            torch.testing.assert_close(
                [ours.mean, ours.covariance_matrix], [theirs.mean, theirs.covariance_matrix]
            )


@pytest.mark.parametrize("weighted", [False, True])
def test_hyperparameters_that_promise_too_much_are_scaled_to_the_other_rows(weighted):
    x = 6 * torch.rand(1200, 1, dtype=torch.float64)
    y, model = (
        x + x.sin() + 0.3 * torch.randn_like(x),
        ExactGP(1, noise=0.05, max_fit_rows=50, linear_mean=True),
    )
    guide = BaselineGuide(model, restarts=1)
    guide.start(x, y, torch.arange(1200) % 4 if weighted else None)
    model.slope.detach().fill_(0.5)
    guide.condition(x, y, torch.arange(1200) % 4 if weighted else None)
    before = Posterior(model, guide).predict(x[:9])
    guide.finish([])
    after = Posterior(model, guide).predict(x[:9])
    torch.testing.assert_close(after.mean, before.mean)
    assert before.std.max() < 0.06
    assert after.std.mean().item() == pytest.approx(0.3, rel=0.2)  # about four standard errors


def test_sgpr_with_every_row_as_an_inducing_point_is_the_exact_gp():
    (x, y), options = table(), {"lengthscale": 1.0, "num_data": 24}
    exact, sparse = (
        started(ExactGP(2, 2, **options), x, y),
        started(SGPR(2, 2, num_inducing=24, **options), x, y),
    )
    for rows in (x, x[:5] + 1):
        torch.testing.assert_close(
            sparse.predict(rows).tensors(), exact.predict(rows).tensors(), atol=1e-4, rtol=0
        )
    losses = [sum(elbo_terms(p.model, p.guide, x, y)) for p in (sparse, exact)]
    torch.testing.assert_close(*losses, atol=1e-3, rtol=0)


def test_sgpr_predicts_as_titsias_does():
    x, y = table()
    posterior = started(model := SGPR(2, num_inducing=5, num_data=24), x, y[:, 0])
    kernel, noise = model.kernels[0], model.likelihood.parts[0].noise
    z, train, new = model.gps[0].kernel.inducing_points, model.standardise(x), model.standardise(x[:4] + 1)
    zz, zx, nz = (kernel(*pair).to_dense() for pair in ((z, z), (z, train), (new, z)))
    sigma = (zz + zx @ zx.T / noise).inverse()
    mean = nz @ sigma @ zx @ model.standard_targets(y[:, 0]) / noise
    variance = kernel.outputscale + (nz @ (sigma - zz.inverse()) @ nz.T).diag()[:, None]
    prediction = posterior.predict(x[:4] + 1)
    torch.testing.assert_close(prediction.mean, model.y_mean + model.y_scale * mean)
    torch.testing.assert_close(prediction.epistemic_std, model.y_scale * variance.sqrt())


def test_the_svgp_loss_is_gpytorchs():
    x, y = table()
    model = SVGP(2, num_inducing=8)
    quiet_fit(model, guide := BaselineGuide(model, restarts=1), (x, y[:, 0]), epochs=5)
    elbo = gpytorch.mlls.VariationalELBO(model.likelihood.parts[0], model.gps[0].train(), num_data=24)
    per_row = elbo(model.gps[0](model.standardise(x[:9])), model.standard_targets(y[:9, 0])[:, 0])
    expected = 24 * (model.y_scale.log()[0] - per_row) - model.log_hyperprior()
    torch.testing.assert_close(sum(elbo_terms(model, guide, x[:9], y[:9, 0])), expected)


@pytest.mark.parametrize("name", MODELS)
def test_a_baseline_trains_predicts_and_reloads(name, tmp_path):
    x, y = table()
    live = started(MODELS[name](), x, y)
    svi = SVI(live.model, live.guide, Adam({"lr": 0.05}), Trace_ELBO())
    losses = [svi.step(x, y) for _ in range(4)]
    assert losses[-1] < losses[0]
    live.predict(x)  # fills GPyTorch's caches, which must not outlive the next step

    posterior = quiet_fit(live.model, live.guide, (x, y), epochs=2, optimizer=torch.optim.Adam, lr=0.05)
    prediction = live.predict(x[:3] + 1)
    posterior.save(tmp_path / "m")
    for other in (posterior, load(tmp_path / "m"), pickle.loads(pickle.dumps(live))):
        torch.testing.assert_close(other.predict(x[:3] + 1).tensors(), prediction.tensors())
    f = Predictive(live.model, guide=live.guide, num_samples=4000, parallel=True)(x[:3] + 1)["f"]
    assert_same_mean((f - prediction.mean) ** 2, prediction.epistemic_std.expand(2, -1, -1) ** 2)


def test_an_exact_gp_too_large_for_memory_is_refused_at_once():
    model, x = ExactGP(1), torch.randn(2_000_000, 1)
    with pytest.raises(ValueError, match=r"2,000,000 rows.*GB.*FactorisedGuide"):
        quiet_fit(model, BaselineGuide(model), (x, x))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", MODELS)
def test_cuda_agrees_with_the_cpu(name):
    model, (x, y) = MODELS[name](), table()
    posterior = quiet_fit(model, BaselineGuide(model), (x, y), epochs=2, device="cuda")
    on_gpu = posterior.predict(x).tensors()
    torch.testing.assert_close(on_gpu, posterior.to("cpu").predict(x).tensors(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", [ExactGP, SGPR])
def test_wild_rows_spoil_neither_their_neighbours_nor_each_other(kind):
    x = torch.linspace(0, 6, 30)
    model = kind(1, **({"num_inducing": 8} if kind is SGPR else {}))
    posterior = quiet_fit(
        model, BaselineGuide(model, restarts=1), (x, x.sin() + 0.1 * torch.randn(30)), epochs=1
    )
    rows = [1.5, 999_999_999.0, 4.7, -3e9, 2e9, 1e13]
    together, alone = posterior.predict(rows), [posterior.predict([row]) for row in rows]
    torch.testing.assert_close(together.tensors(), together.join(alone).tensors())
    assert together.epistemic_std[1] > 5 * together.epistemic_std[0]
