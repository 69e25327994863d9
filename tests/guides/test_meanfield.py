import pytest
import torch
import torch.nn.functional as F
from pyro import poutine
from pyro.infer import Predictive
from torch import nn

from pyrobcnn import Posterior
from pyrobcnn.guides import MeanFieldGuide
from pyrobcnn.guides.noise_level import out_of_fold
from pyrobcnn.models import MLP, BayesianNetwork, GaussianLikelihood
from pyrobcnn.training.elbo import elbo_terms
from tests.cases import assert_covers, assert_same_mean, assert_same_moments, classifier, images, quiet_fit


class Awkward(nn.Module):
    """Uses of a weight for which an independent draw of each output would be wrong."""

    def __init__(self, use):
        super().__init__()
        self.use, self.layer, self.conv = use, nn.Linear(3, 3), nn.Conv1d(4, 2, 2, groups=2)

    def forward(self, x):  # [N, 4, 3]
        if self.use == "twice":
            return self.layer(x[:, 0]) + self.layer(x[:, 1])
        if self.use == "tokens":
            return self.layer(x).sum(1)
        if self.use == "folded tokens":
            return self.layer(x.reshape(-1, 3)).reshape(x.shape).sum(1)
        if self.use == "matmul":
            return x[:, 0] @ self.layer.weight
        if self.use == "tied":
            return self.layer(x[:, 0]) + F.linear(x[:, 0], self.layer.weight.T, None)
        return self.conv(x).sum(2) if self.use == "conv" else self.layer(x[:, 0])


def training_outputs(model, guide, x):
    """f as SVI computes it, with the guide's hint."""
    return poutine.replay(model, trace=poutine.trace(guide).get_trace(x))(x).detach()


@pytest.mark.parametrize("use", ["once", "twice", "tokens", "folded tokens", "matmul", "tied", "conv"])
def test_every_estimator_has_the_marginal_of_sampled_weights(use):
    model = BayesianNetwork(Awkward(use), GaussianLikelihood())
    guide, x = MeanFieldGuide(model, init_scale=0.5), 1 + 0.2 * torch.randn(2, 4, 3)
    oracle = Predictive(model, guide=guide, num_samples=4000, parallel=True)(x)["f"]
    assert_same_moments(torch.stack([training_outputs(model, guide, x) for _ in range(250)]), oracle)
    assert_same_moments(Posterior(model, guide).predict(x, 4000, return_samples=True).samples, oracle)


@pytest.mark.parametrize("use", ["once", "conv"])
def test_equal_rows_get_different_noise_in_training(use):
    model = BayesianNetwork(Awkward(use), GaussianLikelihood())
    f = training_outputs(model, MeanFieldGuide(model, init_scale=0.5), torch.randn(1, 4, 3).expand(50, 4, 3))
    assert (f.std(0) > 0.1).all()


@pytest.mark.parametrize("batch_size", [10, 103])
def test_conjugate_regression_gives_the_closed_form_posterior(batch_size):
    """The outputs are replicas of one problem, each with its own noise. They give the standard error."""
    x, replicas = torch.randn(103, 3), 40
    y = x @ torch.tensor([1.0, -2.0, 0.5]) + 2 * torch.randn(103)
    likelihood = GaussianLikelihood(noise=2.0, learn=False)
    model = BayesianNetwork(nn.Linear(3, replicas, bias=False), likelihood, prior_scale=0.3)
    guide, data = MeanFieldGuide(model, init_scale=0.05), (x, y[:, None].expand(-1, replicas))
    quiet_fit(model, guide, data, batch_size=batch_size, epochs=18 * batch_size, lr=0.015, seed=0)

    precision = x.T @ x / 4 + torch.eye(3) / 0.3**2
    assert_same_mean(guide.mean_weights()["weight"], (precision.inverse() @ x.T @ y / 4).expand(2, 3))
    assert_same_mean(guide.scales()["weight"], precision.diag().rsqrt().expand(2, 3))


def test_kl_weight_multiplies_the_kl():
    plain, tempered = (elbo_terms(*classifier(name), *images())[1] for name in ("meanfield", "tempered"))
    torch.testing.assert_close(tempered, 0.1 * plain)


def test_padding_adds_no_noise():
    model = BayesianNetwork(nn.Sequential(nn.Embedding(3, 2, padding_idx=0), nn.Flatten()), "gaussian")
    spread = Posterior(model, MeanFieldGuide(model)).predict(torch.tensor([[1, 0]])).epistemic_std[0]
    assert spread[2:].max() < 1e-8 < 1e-3 < spread[:2].min()


def test_a_network_with_more_weights_than_rows_fits_them():
    x = 4 * torch.rand(500, 1) - 2
    y = (3 * x).sin() + 0.1 * torch.randn(500, 1)
    model = BayesianNetwork(MLP(1), "gaussian")
    posterior = quiet_fit(model, MeanFieldGuide(model), (x[:100], y[:100]), seed=0)
    prediction = posterior.predict(x[100:], seed=0)
    lower, upper = prediction.interval(0.95)
    assert 0.07 < posterior.model.likelihood.noise.item() < 0.2
    assert (prediction.mean - y[100:]).square().mean().sqrt() < 0.2
    assert_covers(((lower < y[100:]) & (y[100:] < upper)).numpy(), 0.95, training_rows=100)


def test_the_noise_is_not_that_of_rows_which_the_network_knows_by_heart():
    x, net = torch.randn(60, 10), MLP(10, widths=[200])
    net.out.weight.data.normal_(std=0.2)
    features = F.pad(net.hidden[0](x).relu(), (0, 1), value=1.0).detach()
    y = torch.randn(60, 1)
    solution = torch.linalg.pinv(features) @ y
    net.out.weight.data, net.out.bias.data = solution[:-1].T.clone(), solution[-1].clone()
    assert (net(x) - y).abs().max() < 1e-3
    held, f = out_of_fold(BayesianNetwork(net, "gaussian"), x, y, None)
    assert sorted(held.tolist()) == list(range(60))
    assert (f - y[held]).square().mean().sqrt() > 0.8 * y.std()


@pytest.mark.parametrize("prior", [None, "learned"])
def test_the_restraint_changes_the_gradient_and_never_lowers_the_loss(prior, monkeypatch):
    monkeypatch.setattr("pyrobcnn.guides.noise_level._MOST_STEPS", 10)
    x = torch.randn(10, 1)
    model = BayesianNetwork(MLP(1, widths=[60]), "gaussian", 10, prior=prior)
    guide = MeanFieldGuide(model)
    scales = list(guide.log_scale.values())
    plain = elbo_terms(model, guide, x, x)[1]
    guide.start(x, x.sin())
    restrained = elbo_terms(model, guide, x, x)[1]
    torch.testing.assert_close(restrained, plain)
    pulls = [100 / 181 * gradient for gradient in torch.autograd.grad(plain, scales)]
    torch.testing.assert_close(list(torch.autograd.grad(restrained, scales)), pulls)
    model.likelihood.log_noise.data += 0.1
    assert elbo_terms(model, guide, x, x)[1] > plain + 1


def test_a_small_model_or_one_that_opts_out_has_the_plain_elbo():
    x = torch.randn(50, 1)
    for net, restrain in ((nn.Linear(1, 1), True), (MLP(1), False)):
        model = BayesianNetwork(net, "gaussian")
        assert (
            quiet_fit(model, MeanFieldGuide(model, restrain=restrain), (x, x), epochs=1).guide.restraint
            is None
        )


def test_batches_may_differ_in_length():
    batches = [(torch.randint(5, (4, length)), torch.randn(4, 1)) for length in (2, 3, 2)]
    model = BayesianNetwork(nn.Sequential(nn.EmbeddingBag(5, 3), nn.Linear(3, 1)), "gaussian", 12)
    loader = torch.utils.data.DataLoader(batches, None)
    assert quiet_fit(model, MeanFieldGuide(model), loader, epochs=1).guide.restraint is not None
