"""`to_botorch`, under BoTorch's own acquisition functions and optimiser."""

from functools import cache

import pytest
import torch
from botorch.acquisition import LogExpectedImprovement, qLogExpectedImprovement, qLogNoisyExpectedImprovement
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.generation import MaxPosteriorSampling
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler

from pyrobcnn import Ensemble
from pyrobcnn.guides import BaselineGuide, BernoulliGuide, VSSGPGuide
from pyrobcnn.models import MLP, SVGP, BayesianNetwork, ExactGP, SpectralGP
from tests.cases import assert_gaussian, assert_same_mean, classifier, images, quiet_fit, table

X = torch.linspace(0, 1, 9, dtype=torch.float64)[:, None]
Y = 1 - 10 * (X - 0.56) ** 2
BOUNDS = torch.tensor([[0.0], [1.0]], dtype=torch.float64)
MODELS = {
    "exact": (lambda: ExactGP(1), BaselineGuide, 2),
    "svgp": (lambda: SVGP(1, num_inducing=6, lengthscale=0.3), BaselineGuide, 20),
    "vssgp": (lambda: SpectralGP(1, num_features=10), VSSGPGuide, 1),
    "network": (
        lambda: BayesianNetwork(MLP(1, widths=[16], activation="tanh").double(), "gaussian"),
        BernoulliGuide,
        20,
    ),
}


@cache
def fitted(name):
    if name == "ensemble":
        return Ensemble([fitted("exact"), fitted("vssgp")])
    make_model, make_guide, epochs = MODELS[name]
    model = make_model()
    return quiet_fit(model, make_guide(model), (X, Y), epochs=epochs, seed=0)


def sampler(count=32):
    return SobolQMCNormalSampler(torch.Size([count]), seed=0)


@pytest.mark.parametrize("name", [*MODELS, "ensemble"])
def test_a_candidates_value_is_its_own_and_has_its_true_gradient(name, monkeypatch):
    monkeypatch.setattr("pyrobcnn.models.gp.baseline._ROWS_OF_SETS", 6)
    acquisition = qLogExpectedImprovement(fitted(name).to_botorch(), 0.5, sampler())
    candidates = (1.6 * torch.rand(5, 2, 1, dtype=torch.float64) - 0.3).requires_grad_()
    values = acquisition(candidates)
    torch.testing.assert_close(
        values, torch.cat([acquisition(one[None]) for one in candidates]), atol=1e-4, rtol=1e-4
    )
    (gradient,) = torch.autograd.grad(values.sum(), candidates)
    step = 1e-4 * torch.randn_like(candidates)
    change = acquisition(candidates + step) - acquisition(candidates - step)
    torch.testing.assert_close(change, 2 * (gradient * step).sum((1, 2)), atol=1e-5, rtol=0.05)


def test_its_draws_are_the_joint_posterior_with_and_without_noise():
    x, y = table()
    model = ExactGP(2, 2, average=False)
    posterior = quiet_fit(model, BaselineGuide(model, restarts=1), (x, y), epochs=1)
    candidates = (x[:1] + torch.randn(6, 2).double()).view(2, 3, 2)
    with model._exact_solves(training=False), torch.no_grad():
        covariance = model.y_scale[1] ** 2 * model.posteriors(candidates[1])[1].covariance_matrix
    for noise in (False, True):
        ours = posterior.to_botorch().posterior(candidates, output_indices=[1], observation_noise=noise)
        expected = covariance + noise * model.likelihood.noise[1].detach() ** 2 * torch.eye(3)
        torch.testing.assert_close(ours.variance[1, :, 0], expected.diag())
        assert_gaussian(ours.rsample(torch.Size([3000]))[:, 1, :, 0], ours.mean[1, :, 0], expected)

    lower = ScalarizedPosteriorTransform(torch.tensor([-1.0, 0.0]).double())
    negated = posterior.to_botorch().posterior(candidates, posterior_transform=lower)
    torch.testing.assert_close(negated.mean[1, :, 0], -posterior.predict(candidates[1]).mean[:, 0])
    assert_same_mean(negated.rsample(torch.Size([500])), negated.mean.expand(2, -1, -1, -1))


@pytest.mark.filterwarnings("ignore:Optimization failed")
@pytest.mark.parametrize("name", ["exact", "vssgp"])
def test_botorch_finds_the_peak(name):
    model = fitted(name).to_botorch()
    found = [MaxPosteriorSampling(model)(torch.linspace(0, 1, 50).double()[:, None], 2)]
    for acquisition, q in (
        (LogExpectedImprovement(model, Y.max()), 1),
        (qLogNoisyExpectedImprovement(model, X, sampler()), 2),
    ):
        found.append(optimize_acqf(acquisition, BOUNDS, q, 2, 16, options={"maxiter": 10})[0])
    assert all((batch - 0.56).abs().min() < 0.05 for batch in found)


def test_classes_and_a_wrong_number_of_outputs_are_refused():
    model, guide = classifier()
    x, y = images()
    with pytest.raises(ValueError, match="predicts classes"):
        quiet_fit(model, guide, (x, y), epochs=1).to_botorch()
    with pytest.raises(ValueError, match=r"num_outputs=1"):
        _ = fitted("exact").to_botorch(2).posterior(X).mean
