"""`log_evidence` for networks, against the closed form of Bayesian linear regression."""

import math
from functools import partial

import pytest
import scipy
import torch
import torch.nn.functional as F
from pyro import poutine
from pyro.distributions import MultivariateNormal, Normal, StudentT
from pyro.infer import autoguide
from torch import nn

from pyrobcnn import Posterior
from pyrobcnn.guides import BernoulliGuide, ConcreteGuide, LaplaceGuide, MeanFieldGuide, PointGuide
from pyrobcnn.models import MLP, BayesianNetwork, CategoricalLikelihood, GaussianLikelihood, SpectralGP
from tests.cases import quiet_fit

pytestmark = pytest.mark.filterwarnings("ignore:The network fits these targets")

GENERATOR = torch.Generator().manual_seed(0)
X = (torch.randn(30, 2, generator=GENERATOR) @ torch.tensor([[1.0, 0.9], [0.0, 0.4]])).double()
Y = X @ torch.tensor([1.0, -1.0]).double() + 0.5 * torch.randn(30, generator=GENERATOR)
PRECISION = X.T @ X / 0.25 + torch.eye(2) / 4
MEAN = PRECISION.inverse() @ (X.T @ Y / 0.25 + 0.5 / 4)
ERROR = 4.5 * 0.03  # standard errors, times the one at which the estimate stops


def linear(prior=None):
    net = nn.Linear(2, 1, bias=False).double()
    return BayesianNetwork(net, GaussianLikelihood(noise=0.5, learn=False), prior=prior or Normal(0.5, 2.0))


def exact(centre=0.5, scale=2.0):
    return MultivariateNormal(centre * X.sum(1), scale**2 * X @ X.T + 0.25 * torch.eye(30)).log_prob(Y).item()


def at_optimum(guide):
    guide.mean_weights()["weight"].data.copy_(MEAN)
    guide.log_scale.by_name()["weight"].data.copy_(-PRECISION.diag().log() / 2)
    return guide


@pytest.mark.parametrize("kl_weight", [1.0, 0.1])
def test_mean_field_loses_just_its_correlations(kl_weight, monkeypatch):
    monkeypatch.setattr("pyrobcnn.footprint._CPU_CHUNK", 40_000)
    model = linear()
    found = Posterior(model, at_optimum(MeanFieldGuide(model, kl_weight=kl_weight))).log_evidence(X, Y)
    gap = (PRECISION.diag().log().sum() - PRECISION.logdet()).item() / 2
    assert gap > 4 * ERROR
    assert found == pytest.approx(exact() - gap, abs=ERROR)


def test_a_kl_with_no_closed_form_is_estimated():
    """A Student's t with so many degrees of freedom is the Gaussian."""
    models = linear(), linear(StudentT(1e6, 0.5, 2.0))
    closed, drawn = (Posterior(m, at_optimum(MeanFieldGuide(m))).log_evidence(X, Y) for m in models)
    assert drawn == pytest.approx(closed, abs=math.sqrt(2) * ERROR)


@pytest.mark.parametrize("covariance", ["full", "kronecker"])
def test_laplaces_estimate_is_exact_wherever_the_weights_are(covariance):
    model = linear()
    posterior = quiet_fit(model, LaplaceGuide(model, covariance=covariance), (X, Y))
    assert posterior.log_evidence(X, Y) == pytest.approx(exact(), abs=1e-4)


def test_laplaces_estimate_for_classes_is_near_the_integral():
    x = torch.randn(200, 1).double()
    y = torch.bernoulli(x.sigmoid())
    grid = torch.linspace(-4, 4, 4001).double()
    log_joint = F.logsigmoid((2 * y - 1) * x * grid).sum(0) + Normal(0.0, 1.0).log_prob(grid)
    net = nn.Linear(1, 1, bias=False).double()
    net.weight.data.fill_(grid[log_joint.argmax()])
    model = BayesianNetwork(net, "binary", prior=Normal(0.0, 1.0))
    integral = log_joint.logsumexp(0).item() + math.log(0.002)
    assert quiet_fit(model, LaplaceGuide(model), (x, y)).log_evidence(x, y) == pytest.approx(
        integral, abs=0.02
    )


def test_an_autoguide_that_is_the_posterior_gives_the_evidence():
    model = linear()
    guide = autoguide.AutoMultivariateNormal(model)
    posterior = Posterior(model, guide)
    posterior.family.build()
    guide.loc.data.copy_(MEAN)
    root = torch.linalg.cholesky(PRECISION.inverse())
    guide.scale = root.diag()
    guide.scale_tril = root / root.diag()[:, None]
    assert posterior.log_evidence(X, Y) == pytest.approx(exact(), abs=1e-4)


@pytest.mark.parametrize("make", [autoguide.AutoNormal, autoguide.AutoNormalMessenger])
def test_an_autoguide_has_the_bound_of_the_same_mean_field(make):
    model = linear()
    start = autoguide.init_to_value(values={"net.weight": MEAN[None]})
    found = Posterior(model, make(model, init_loc_fn=start, init_scale=0.1)).log_evidence(X, Y)
    gap = torch.distributions.kl_divergence(
        MultivariateNormal(MEAN, 0.01 * torch.eye(2).double()), MultivariateNormal(MEAN, PRECISION.inverse())
    )
    assert found == pytest.approx(exact() - gap.item(), abs=ERROR)


def test_an_autoguide_on_a_spectral_gp_gives_a_bound():
    model = SpectralGP(2, num_features=3)
    posterior = quiet_fit(model, autoguide.AutoNormal(model), (X, Y), epochs=60, lr=0.05, seed=0)
    losses = 30 * torch.tensor(posterior.history.loss[-10:])
    assert abs(posterior.log_evidence(X, Y) + losses.mean()) < 4.5 * losses.std() / math.sqrt(10) + 1


def test_a_learned_prior_is_where_the_exact_evidence_peaks():
    """The inputs are orthogonal, so mean field is exact."""
    x = 3 * torch.linalg.qr(torch.randn(60, 8)).Q
    y = x @ (4 * torch.randn(8)) + torch.randn(60)

    def evidence(scale):
        spread = scale**2 * x.double() @ x.double().T + torch.eye(60)
        return MultivariateNormal(0 * spread[0], spread).log_prob(y).item()

    best = scipy.optimize.minimize_scalar(lambda scale: -evidence(scale), bounds=(0.1, 20)).x
    net = nn.Linear(8, 1, bias=False)
    model = BayesianNetwork(net, GaussianLikelihood(noise=1.0, learn=False), prior="learned")
    posterior = quiet_fit(model, MeanFieldGuide(model), (x, y), epochs=400, lr=0.1, seed=0)
    assert posterior.model.learned_scales()[""] == pytest.approx(best, rel=0.03)
    assert (
        evidence(1.0) + 10 < evidence(best) - 0.5 < posterior.log_evidence(x, y) < evidence(best) + ERROR * 4
    )


def partly_a_point(model):
    guide = autoguide.AutoGuideList(model)
    guide.append(autoguide.AutoNormal(poutine.block(model, hide=["net.out.bias"])))
    guide.append(autoguide.AutoDelta(poutine.block(model, expose=["net.out.bias"])))
    return guide


@pytest.mark.parametrize(
    "make", [PointGuide, BernoulliGuide, ConcreteGuide, autoguide.AutoDelta, partly_a_point]
)
def test_a_guide_with_no_bound_says_why(make):
    model = BayesianNetwork(MLP(2, widths=[3]), "gaussian")
    with pytest.raises(ValueError, match="KL to the prior is infinite"):
        Posterior(model, make(model)).log_evidence(X, Y)


def test_draws_and_losses_have_no_evidence():
    with pytest.raises(ValueError, match="normalising constant"):
        Posterior.from_samples(linear(), {"net.weight": torch.ones(5, 1, 2)}).log_evidence(X, Y)
    for make in (partial(CategoricalLikelihood, label_smoothing=0.1), lambda: "hinge"):
        model = BayesianNetwork(nn.Linear(2, 2), make())
        with pytest.raises(ValueError, match="losses and not likelihoods"):
            Posterior(model, MeanFieldGuide(model)).log_evidence(X, (Y > 0).long())
