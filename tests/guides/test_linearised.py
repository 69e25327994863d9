"""LaplaceGuide over all the layers, against a Jacobian and a precision matrix that are written out."""

import pytest
import torch
from pyro.distributions import Normal
from torch import nn
from torch.distributions import MultivariateNormal
from torch.func import functional_call

from pyrobcnn import load
from pyrobcnn.guides import LaplaceGuide
from pyrobcnn.models import MLP, BayesianNetwork, GaussianLikelihood
from tests.cases import assert_gaussian, quiet_fit

pytestmark = pytest.mark.filterwarnings("ignore:The network fits these targets")


def jacobian(net, x):
    names, weights = zip(*net.named_parameters(), strict=True)
    parts = torch.autograd.functional.jacobian(
        lambda *values: functional_call(net, dict(zip(names, values, strict=True)), x).flatten(), weights
    )
    return torch.cat([part.flatten(1) for part in parts], 1)


def trained(net, x, y, steps=300):
    optimiser = torch.optim.Adam(net.parameters(), 0.01, weight_decay=1e-4)
    for _ in range(steps):
        optimiser.zero_grad()
        (net(x) - y).square().mean().backward()
        optimiser.step()
    return net


def test_a_regressor_has_the_posterior_and_the_evidence_of_its_linearisation():
    net = MLP(2, 2, widths=[3], activation="tanh").double()
    x, y = torch.randn(2, 40, 2).double()
    prior = {"hidden": Normal(0.25, 2.0), "out": Normal(0.0, 0.5)}
    model = BayesianNetwork(net, GaussianLikelihood(noise=0.5, learn=False), prior=prior)
    posterior = quiet_fit(model, LaplaceGuide(model), (x, y), batch_size=7)
    assert posterior.guide.is_linearised

    variances = torch.tensor([4.0] * 9 + [0.25] * 8).double()
    slopes = jacobian(net, x)
    covariance = torch.linalg.inv(slopes.T @ slopes / 0.25 + variances.reciprocal().diag())
    new = 3 * torch.randn(2, 2).double()
    of_f = jacobian(net, new) @ covariance @ jacobian(net, new).T
    prediction = posterior.predict(new)
    torch.testing.assert_close(prediction.mean, net(new).detach())
    torch.testing.assert_close(prediction.epistemic_std.flatten(), of_f.diag().sqrt())
    functions = posterior.sample(new, 4000, noise=False, seed=0)[::2]  # one of each opposite pair
    assert_gaussian(functions.flatten(1), net(new).detach().flatten(), of_f)

    offset = torch.tensor([0.25] * 9 + [0.0] * 8) - nn.utils.parameters_to_vector(net.parameters())
    spread = slopes * variances @ slopes.T + 0.25 * torch.eye(80)
    exact = MultivariateNormal(net(x).flatten() + slopes @ offset, spread).log_prob(y.flatten())
    assert posterior.log_evidence(x, y) == pytest.approx(exact.item(), abs=1e-4)


def test_a_classifier_has_the_gauss_newton_precision_of_its_weighted_loss():
    net = MLP(2, 3, widths=[2], activation="tanh").double()
    x, y, weights = torch.randn(30, 2).double(), torch.arange(30) % 3, torch.rand(30).double()
    model = BayesianNetwork(net)
    root = quiet_fit(model, LaplaceGuide(model, tune_prior=False), (x, y), sample_weight=weights).guide.root
    probs = net(x).softmax(1).detach()
    information = torch.block_diag(
        *(w * (p.diag() - p.outer(p)) for w, p in zip(weights, probs, strict=True))
    )
    precision = jacobian(net, x).T @ information @ jacobian(net, x) + torch.eye(15)
    torch.testing.assert_close((root.T @ root).inverse(), precision)


@pytest.mark.parametrize("prior", [None, "learned"])
def test_it_covers_a_gap_that_the_last_layer_misses(prior):
    sides = 0.8 + 1.2 * torch.rand(100, 1)
    x = torch.cat([-sides[:50], sides[50:], torch.linspace(-0.6, 0.6, 100)[:, None]])
    y = (3 * x).sin() + 0.3 * x + 0.1 * torch.randn(200, 1)
    model = BayesianNetwork(trained(MLP(1), x[:100], y[:100]), "gaussian", prior=prior)
    coverage = []
    for all_layers in (False, None):
        posterior = quiet_fit(model, LaplaceGuide(model, all_layers=all_layers), (x[:100], y[:100]))
        lower, upper = posterior.predict(x[100:]).interval(0.95)
        coverage.append(((lower < y[100:]) & (y[100:] < upper)).float().mean())
    assert coverage[0] < 0.9 <= coverage[1]
    assert posterior.predict(x[:100]).std.mean() < 0.15


@pytest.mark.parametrize("copies", [1, 3])
def test_the_saved_posterior_does_not_single_out_the_training_rows(copies, tmp_path):
    """With so little noise, the exact posterior's spread is 0.001 at each row, which locates it."""
    x, net = torch.randn(30, 8), MLP(8, widths=[40], activation="tanh")
    model = BayesianNetwork(net, GaussianLikelihood(noise=1e-3, learn=False))
    data = x.repeat(copies, 1), net(x).detach().repeat(copies, 1)
    quiet_fit(model, LaplaceGuide(model, tune_prior=False), data).save(tmp_path / "m")
    loaded = load(tmp_path / "m")
    assert loaded.predict(x).epistemic_std.min() > 0.05
    for tensor in loaded.guide.state_dict().values():
        assert not torch.isin(x, tensor).all(1).any()


def test_too_many_rows_get_the_last_layer_and_a_later_fit_can_have_all_again(monkeypatch):
    monkeypatch.setattr("pyrobcnn.guides.all_layers._MOST_SIDE", 20)
    x = torch.randn(50, 2)
    model = BayesianNetwork(MLP(2, widths=[9]), GaussianLikelihood(learn=False))
    guide = LaplaceGuide(model)
    assert quiet_fit(model, guide, (x[:20], x[:20, 0])).guide.is_linearised
    found = quiet_fit(model, guide, (x, x[:, 0]), batch_size=8, seed=0)
    expected = quiet_fit(model, LaplaceGuide(model, layer="out"), (x, x[:, 0]), batch_size=8, seed=0)
    torch.testing.assert_close(found.guide.state_dict(), expected.guide.state_dict())
    assert quiet_fit(model, guide, (x[:20], x[:20, 0])).guide.is_linearised


def test_a_network_that_cannot_be_linearised_gets_a_warning_and_the_last_layer():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, h):
            return 2 * h

        @staticmethod
        def backward(ctx, gradient):
            return 2 * gradient

    class Net(MLP):
        def forward(self, x):
            return self.out(Doubled.apply(self.hidden[0](x)))

    model, x = BayesianNetwork(Net(2, widths=[3]), "gaussian"), torch.randn(9, 2)
    with pytest.warns(UserWarning, match="covers only out"):
        assert not quiet_fit(model, LaplaceGuide(model), (x, x[:, 0])).guide.is_linearised


def test_an_exported_regressor_is_as_unsure(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x = BayesianNetwork(MLP(2, widths=[4]), "gaussian"), torch.randn(20, 2)
    posterior = quiet_fit(model, LaplaceGuide(model), (x, x[:, 0]))
    posterior.export(tmp_path / "m.onnx", x)
    (std,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(["std"], {"x": (5 * x).numpy()})
    torch.testing.assert_close(torch.from_numpy(std).float(), posterior.predict(5 * x).std, rtol=1e-3, atol=0)


def test_targets_that_are_all_noise_leave_the_weights_unsure():
    model, x = BayesianNetwork(MLP(2, widths=[9]), "gaussian"), torch.randn(10, 2)
    posterior = quiet_fit(model, LaplaceGuide(model), (x.repeat(2, 1), torch.arange(20) // 10 - 0.5))
    assert posterior.predict(5 * x).epistemic_std.min() > 0.05
