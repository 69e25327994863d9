"""`log_evidence` of the GPs, against the closed form."""

import pytest
import torch
from torch.distributions import MultivariateNormal

from pyrobcnn import Posterior
from pyrobcnn.guides import BaselineGuide, FactorisedGuide, VSSGPGuide
from pyrobcnn.models import MLP, SGPR, SVGP, ExactGP, SpectralGP
from pyrobcnn.models.gp.covariance import Covariance
from pyrobcnn.training.elbo import elbo_terms
from tests.cases import assert_same_mean, quiet_fit, table

KNOWN = {"lengthscale": 2.0, "noise": 0.7, "num_data": 24}


def started(model, guide, x, y):
    guide.start(x, y)
    return Posterior(model, guide)


def closed_form(kernel, y, noise=0.7):
    """Of a GP with the targets' own mean, and a kernel in units of their variance."""
    covariance = y.var(correction=0) * kernel + noise**2 * torch.eye(len(y))
    return MultivariateNormal(y.mean().expand_as(y), covariance).log_prob(y).item()


def test_it_is_exact_for_the_exact_gp_and_a_bound_that_tightens_for_the_sparse_ones():
    x, y = table()
    expected = sum(closed_form((-torch.cdist(x, x).square() / 8).exp(), column) for column in y.T)
    models = (
        ExactGP(2, 2, max_fit_rows=9, **KNOWN),
        SGPR(2, 2, num_inducing=24, **KNOWN),
        SGPR(2, 2, num_inducing=5, **KNOWN),
    )
    exact, full, few = (started(m, BaselineGuide(m, restarts=1), x, y).log_evidence(x, y) for m in models)
    assert [exact, full] == pytest.approx([expected] * 2, abs=1e-3)
    assert few < expected - 1

    model = SVGP(2, 2, num_inducing=24, **KNOWN)
    posterior = started(model, BaselineGuide(model, restarts=1), x, y)
    assert posterior.log_evidence(x, y) < expected - 1
    for output, column in enumerate(model.residuals(x, y).T):
        model.set_optimal_q(output, model.standardise(x), model.standardise(x), column, torch.ones(24))
    assert posterior.log_evidence(x, y) == pytest.approx(expected, abs=0.01)


@torch.no_grad()
def test_it_is_exact_for_fixed_features():
    x, y = table()
    model = SpectralGP(2, num_features=7, **KNOWN)
    guide = VSSGPGuide(model, frequencies="fixed", restarts=1)
    posterior = started(model, guide, x, y[:, 0])
    features = guide.q_features.features(model, x.dtype).moments(model.standardise(x))[0] * model.amplitude()
    assert posterior.log_evidence(x, y[:, 0]) == pytest.approx(closed_form(features @ features.T, y[:, 0]))


@pytest.mark.parametrize("make", [VSSGPGuide, FactorisedGuide])
@torch.no_grad()
def test_point_phases_are_charged_for_so_that_it_is_a_bound(make):
    """The oracle averages the likelihood over the prior's frequencies and phases."""
    x, y = (values[:8] for values in table())
    model = SpectralGP(2, num_features=3)
    posterior = quiet_fit(
        model,
        make(model, restarts=1, backstop=False),
        (x, y[:, 0]),
        epochs=60 if make is FactorisedGuide else 3,
        seed=0,
    )
    w, b = (model.prior(site).sample(torch.Size([20_000])) for site in "wb")
    features = (model.standardise(x) @ model.input_weights(w).mT + b[:, None]).cos() * model.amplitude()
    covariance = model.y_scale**2 * features @ features.mT + model.likelihood.noise**2 * torch.eye(8)
    evidence = MultivariateNormal(model.y_mean.expand(8), covariance).log_prob(y[:, 0]).exp().mean().log()
    objective = -sum(elbo_terms(model, posterior.guide, x, y[:, 0]))
    assert evidence - 15 < posterior.log_evidence(x, y[:, 0]) < min(evidence + 0.01, objective + 1e-6)
    assert posterior.guide.q_features.phases == "fixed"


@pytest.mark.parametrize("kind", ["spectral", "svgp"])
@torch.no_grad()
def test_for_classes_it_is_the_mean_of_the_training_objective(kind):
    x, y = table()
    labels = (y[:, 0] > 5).long()
    model = (SpectralGP if kind == "spectral" else SVGP)(2, 2, likelihood="categorical", **KNOWN)
    guide = FactorisedGuide(model, phases="uniform") if kind == "spectral" else BaselineGuide(model)
    posterior = started(model, guide, x, labels)
    hyperprior = model.log_hyperprior() if kind == "svgp" else 0
    objectives = torch.stack([-sum(elbo_terms(model, guide, x, labels)) - hyperprior for _ in range(40)])
    assert_same_mean(
        objectives, torch.tensor([posterior.log_evidence(x, labels, seed=seed) for seed in range(3)])
    )


def test_it_prefers_the_kernel_that_made_the_data():
    x = torch.linspace(0, 10, 120).double()[:, None]
    rough = Covariance.of(SpectralGP(1, kernel="matern12"))(x, x)[0].detach()
    y = MultivariateNormal(torch.zeros(120).double(), rough).sample()
    models = [ExactGP(1, kernel=kernel, average=False) for kernel in ("matern12", "squared_exponential")]
    right, wrong = (
        quiet_fit(m, BaselineGuide(m, restarts=2), (x, y), epochs=1).log_evidence(x, y) for m in models
    )
    assert right > wrong + 3


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: VSSGPGuide(SpectralGP(2), frequencies="point"), "no bound"),
        (lambda: BaselineGuide(ExactGP(2, 2, likelihood="categorical")), "made-up targets"),
        (lambda: FactorisedGuide(SpectralGP(3, net=MLP(2, 3))), "point estimates"),
    ],
)
def test_it_is_refused_where_there_is_no_bound(make, reason):
    x, y = table()
    guide, labels = make(), (y[:, 0] > 5).long()
    with pytest.raises(ValueError, match=reason):
        started(guide.model, guide, x, labels).log_evidence(x, labels)
