"""LaplaceGuide against closed forms and autograd."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributions import MultivariateNormal, Normal

from pyrobcnn import Posterior
from pyrobcnn.guides import LaplaceGuide
from pyrobcnn.guides.curvature import Full, Kronecker
from pyrobcnn.models import (
    NIN,
    BayesianNetwork,
    BinaryLikelihood,
    CategoricalLikelihood,
    GaussianLikelihood,
    HingeLikelihood,
    Likelihood,
    PoissonLikelihood,
)
from tests.cases import assert_same_moments, convnet, images, quiet_fit

pytestmark = pytest.mark.filterwarnings("ignore:The network fits these targets")


def covariance(guide):
    basis = torch.kron(guide.left, guide.right.contiguous())
    return basis * guide.spreads.flatten() ** 2 @ basis.T


def ridge(outputs=1, noise=0.5, prior_scale=2.0):
    """Bayesian linear regression, with the layer at its exact posterior mean."""
    x = torch.randn(40, 3, dtype=torch.float64)
    y = x @ torch.randn(3, outputs).double() + 1 + noise * torch.randn(40, outputs)
    design = F.pad(x, (0, 1), value=1.0)
    exact = torch.linalg.inv(design.T @ design / noise**2 + torch.eye(4) / prior_scale**2)
    mean, net = exact @ design.T @ y / noise**2, nn.Sequential(nn.Linear(3, outputs)).double()
    net[0].weight.data, net[0].bias.data = mean[:3].T.clone(), mean[3].clone()
    model = BayesianNetwork(net, GaussianLikelihood(noise=noise, learn=False), prior_scale=prior_scale)
    return model, x, y, mean, exact


@pytest.mark.parametrize("kind", ["full", "kronecker"])
def test_it_is_exact_for_linear_regression(kind):
    model, x, y, mean, exact = ridge(outputs=2)
    posterior = quiet_fit(model, LaplaceGuide(model, tune_prior=False, covariance=kind), (x, y), batch_size=7)
    torch.testing.assert_close(
        covariance(posterior.guide), torch.block_diag(exact, exact), rtol=1e-5, atol=1e-8
    )
    new = F.pad(5 * torch.randn(2, 3, dtype=torch.float64), (0, 1), value=1.0)
    oracle = MultivariateNormal(new @ mean[:, 0], new @ exact @ new.T).sample((4000,))
    draws = posterior.predict(new[:, :3], 8000, return_samples=True, joint=True).samples[::2, :, 0]
    assert_same_moments(draws, oracle)
    assert_same_moments(draws.diff(), oracle.diff())


def test_the_tuned_prior_is_where_the_exact_evidence_peaks():
    torch.manual_seed(0)
    _, x, y, *_ = ridge()
    design = F.pad(x, (0, 1), value=1.0)

    def evidence(scale):
        spread = scale**2 * design @ design.T + 0.25 * torch.eye(40)
        return MultivariateNormal(torch.zeros(40).double(), spread).log_prob(y[:, 0])

    best = max(torch.logspace(-1, 1, 400).tolist(), key=evidence)
    torch.manual_seed(0)
    model = ridge(prior_scale=best)[0]
    model.prior_scale = 30.0
    tuned = quiet_fit(model, LaplaceGuide(model, tune_prior=True), (x, y))
    assert tuned.guide.prior_scale == pytest.approx(best, rel=0.01)
    assert quiet_fit(model, LaplaceGuide(model), (x, y)).guide.prior_scale == pytest.approx(30.0)
    model = BayesianNetwork(model.net, model.likelihood, prior="learned")
    learned = quiet_fit(model, LaplaceGuide(model), (x, y))
    assert learned.model.learned_scales() == {"0": pytest.approx(best, rel=0.01)}
    assert learned.log_evidence(x, y) == pytest.approx(float(evidence(best)), abs=1e-3)


@pytest.mark.parametrize(
    ("likelihood", "width", "ending"),
    [
        (CategoricalLikelihood(), 3, nn.Identity()),
        (CategoricalLikelihood(), 3, nn.LogSoftmax(1)),
        (CategoricalLikelihood(ignore_index=1, class_weights=[1, 2, 3]), 3, nn.Identity()),
        (CategoricalLikelihood(), 1, nn.Identity()),
        (BinaryLikelihood(), 1, nn.Identity()),
        (HingeLikelihood(), 3, nn.Identity()),
    ],
)
def test_the_precision_is_the_hessian_of_the_weighted_loss(likelihood, width, ending):
    net = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, width), ending).double()
    x, y, weights = torch.randn(20, 2).double(), torch.arange(20) % max(width, 2), torch.rand(20).double()
    model, features = BayesianNetwork(net, likelihood), F.pad(net[:2](x).detach(), (0, 1), value=1.0)
    guide = LaplaceGuide(model, tune_prior=False, layer="2")
    quiet_fit(model, guide, (x, y), sample_weight=weights)

    def loss(w):
        return w @ w / 2 - weights @ model.likelihood.log_likelihood(ending(features @ w.view(width, 4).T), y)

    at = torch.column_stack([net[2].weight, net[2].bias]).detach().flatten()
    torch.testing.assert_close(covariance(guide).inverse(), torch.autograd.functional.hessian(loss, at))


def test_any_likelihood_gets_its_information_from_draws():
    f = torch.tensor([[0.0, 1.0]]).expand(500, 2)
    found = Likelihood.information(PoissonLikelihood(), f, f)
    error = found.std(0) / math.sqrt(500)
    assert ((found.mean(0) - f[0].exp().diag()).abs() < 4.5 * error).all()


@given(st.integers(1, 4), st.integers(1, 4), st.integers(0, 99))
def test_the_kronecker_form_is_exact_when_rows_differ_only_in_how_much_they_know(outputs, features, seed):
    torch.manual_seed(seed)
    root, rows = torch.randn(outputs, outputs).double(), torch.randn(9, features).double()
    information, matrices = torch.rand(9, 1, 1) * (root @ root.T), []
    for total in (Full(outputs, features, "cpu"), Kronecker(outputs, features, "cpu")):
        total.add(rows, information)
        left, right, values = total.spectrum()
        basis = torch.kron(left.contiguous(), right.contiguous())
        matrices.append(basis * values.flatten() @ basis.T)
    torch.testing.assert_close(*matrices)


def test_the_tuned_prior_keeps_a_sure_classifier_sure_and_doubts_the_gap(monkeypatch):
    monkeypatch.setattr("pyrobcnn.guides.last_layer._MOST_ROWS", 100)
    y, net = torch.arange(600) % 3, nn.Linear(30, 3, bias=False)
    x = F.one_hot(y, 30) + 0.1 * torch.randn(600, 30)
    net.weight.data = 12 * torch.eye(3, 30)
    model = BayesianNetwork(net)
    posterior = quiet_fit(model, LaplaceGuide(model), (x, y))
    assert posterior.predict(x).log_prob(y).mean() > -0.02
    assert posterior.predict((x[:1] + x[1:2]) / 2).mutual_information > 0.05


def test_fit_changes_no_weight_and_runs_the_network_once_on_each_row():
    net, (x, y), seen = convnet().eval(), images(300), []
    model = BayesianNetwork(net)
    model.survey(x)
    model.net[0].register_forward_hook(lambda _, args, output: seen.append(len(output)))
    posterior = quiet_fit(model, LaplaceGuide(model, all_layers=False), (x, y))
    assert sum(seen) == 300
    torch.testing.assert_close(posterior.mean_network().state_dict(), net.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(posterior.predict(x, 10, return_samples=True).samples.mean(0), net(x))


def test_the_noise_of_a_trained_regressor_is_that_of_its_residuals():
    model, x, y, *_ = ridge(noise=2.0)
    model = BayesianNetwork(model.net, "gaussian")
    noise = quiet_fit(model, LaplaceGuide(model), (x, y)).model.likelihood.noise
    assert noise.item() == pytest.approx((model.net(x) - y).square().mean().sqrt().item(), rel=1e-3)


def test_with_epochs_it_trains_first_and_can_validate():
    model, (x, y) = BayesianNetwork(convnet()), images()
    posterior = quiet_fit(
        model, LaplaceGuide(model), (x, y), epochs=30, lr=0.03, validation=(x, y), patience=9
    )
    prediction = posterior.predict(x)
    assert (prediction.labels == y).all()
    assert prediction.mutual_information.min() > 0


def test_an_untrained_network_gets_a_warning():
    model = BayesianNetwork(convnet())
    with pytest.warns(UserWarning, match="trained weights"):
        quiet_fit(model, LaplaceGuide(model), (torch.randn(200, 2, 5, 5), torch.arange(200) % 3))


def test_a_prior_with_a_mean_and_a_scale_for_the_bias_gives_the_conjugate_covariance():
    model, x, y, *_ = ridge(outputs=2)
    prior = {"0.weight": Normal(1.0, 0.05), "0.bias": Normal(0.0, 3.0)}
    model = BayesianNetwork(model.net, model.likelihood, prior=prior)
    design = F.pad(x, (0, 1), value=1.0)
    exact = torch.linalg.inv(design.T @ design / 0.25 + torch.tensor([400, 400, 400, 1 / 9]).diag())
    for kind in ("full", "kronecker"):
        guide = quiet_fit(model, LaplaceGuide(model, covariance=kind), (x, y)).guide
        torch.testing.assert_close(covariance(guide), torch.block_diag(exact, exact), rtol=1e-4, atol=1e-8)


def test_it_says_what_it_cannot_do():
    model = BayesianNetwork(convnet())
    with pytest.raises(ValueError, match="has not measured its curvature"):
        Posterior(model, LaplaceGuide(model)).predict(images()[0])
    with pytest.raises(ValueError, match="Name one as `layer`: 4, 7"):
        LaplaceGuide(model, layer="0")
    with pytest.raises(ValueError, match="Use MeanFieldGuide"):
        LaplaceGuide(BayesianNetwork(NIN(widths=[2] * 8)))
    with pytest.raises(ValueError, match="covariance='kronecker'"):
        LaplaceGuide(BayesianNetwork(nn.Linear(1000, 10)), covariance="full")
    tokens = BayesianNetwork(nn.Linear(3, 2), CategoricalLikelihood(class_dim=-1))
    with pytest.raises(ValueError, match="one vector for each row"):
        quiet_fit(tokens, LaplaceGuide(tokens), (torch.randn(4, 5, 3), torch.zeros(4, 5).long()))
