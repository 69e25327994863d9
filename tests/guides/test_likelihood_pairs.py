"""The contract's second half: every guide with every likelihood that it suits."""

from functools import partial

import pyro
import pytest
import torch
from pyro.infer import Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoLowRankMultivariateNormal, AutoNormal
from torch import nn

from pyrobcnn import load
from pyrobcnn.evaluation import scores
from pyrobcnn.guides import BaselineGuide, FactorisedGuide, LaplaceGuide, VSSGPGuide
from pyrobcnn.models import SGPR, SVGP, BayesianNetwork, ExactGP, SpectralGP
from tests.cases import NETWORK_GUIDES, Waiting, assert_same_mean, quiet_fit

X = torch.randn(24, 2, generator=torch.Generator().manual_seed(0))
REAL, COUNTS, LABELS = X.sin(), (X + 1).exp().floor(), (X[:, 0] > 0).long() + (X[:, 1] > 0)
# Each likelihood's width of f, and its targets.
LIKELIHOODS = {
    "categorical": (3, LABELS),
    "hinge": (3, LABELS),
    "binary": (2, X > 0),
    "gaussian": (2, REAL),
    "student_t": (2, REAL),
    "heteroscedastic": (4, REAL),
    "mixture": (6, REAL[:, 0]),
    "poisson": (2, COUNTS),
    "negative_binomial": (2, COUNTS),
    "own": (2, X.exp()),
}


def net(width):
    return nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Dropout(0.2), nn.Linear(6, width))


def network(width, likelihood):
    return BayesianNetwork(net(width), likelihood)


def spectral(width, likelihood):
    return SpectralGP(2, width, num_features=5, likelihood=likelihood)


ANY_LIKELIHOOD = {
    **{
        name: (network, NETWORK_GUIDES[name])
        for name in ("bernoulli", "adopted", "concrete", "meanfield", "point")
    },
    "laplace": (network, LaplaceGuide),
    "autonormal": (network, AutoNormal),
    "factorised": (spectral, partial(FactorisedGuide, restarts=1)),
    "spectral low rank": (spectral, AutoLowRankMultivariateNormal),
}
GAUSSIAN_ONLY = {
    "vssgp": (spectral, partial(VSSGPGuide, restarts=1)),
    "exact": (lambda *_: ExactGP(2, 2), partial(BaselineGuide, restarts=1)),
    "sgpr": (lambda *_: SGPR(2, 2, num_inducing=5), partial(BaselineGuide, restarts=1)),
    "svgp": (lambda *_: SVGP(2, 2, num_inducing=5), partial(BaselineGuide, restarts=1)),
}
PAIRS = [(g, name) for g in ANY_LIKELIHOOD for name in LIKELIHOODS] + [(g, "gaussian") for g in GAUSSIAN_ONLY]


@pytest.mark.filterwarnings("ignore:A not p.d.")
@pytest.mark.parametrize(("family", "name"), PAIRS)
def test_a_pair_trains_agrees_with_stock_pyro_calibrates_and_reloads(family, name, tmp_path):
    (make_model, make_guide), (width, y) = (ANY_LIKELIHOOD | GAUSSIAN_ONLY)[family], LIKELIHOODS[name]
    model = make_model(width, Waiting() if name == "own" else name)
    guide = make_guide(model)
    posterior = quiet_fit(model, guide, (X, y), epochs=30, lr=0.05, optimizer=torch.optim.Adam, seed=0)
    assert sum(posterior.history.loss[-5:]) < sum(posterior.history.loss[:5])
    assert not pyro.get_param_store().keys()

    with pyro.get_param_store().scope():
        drawn = Predictive(model, guide=guide, num_samples=2000, parallel=True)(X[:2])["y"]
        # Second, because a training step discards a GP's backstop or particles.
        assert Trace_ELBO().differentiable_loss(model, guide, X, y).isfinite()
    # Repeating a row repeats the prediction, whose own error then counts in the comparison.
    p = [posterior.predict(X[:2], 200) for _ in range(8)]
    if hasattr(p[0], "probs"):
        probs = torch.stack([q.by_class for q in p]).double()
        shares = nn.functional.one_hot(drawn.long(), probs.shape[-1]).double().mean(0)
        # From the probabilities, since a rare class may never be drawn, and so show no variance.
        binomial = probs.mean(0) * (1 - probs.mean(0)) / len(drawn)
        assert (
            (shares - probs.mean(0)).abs() <= 4.5 * (binomial + probs.var(0) / len(p)).sqrt() + 1e-5
        ).all()
    else:
        middle = p[0].quantile(0.6)
        assert_same_mean(drawn.reshape(-1, *middle.shape) <= middle, torch.stack([q.cdf(middle) for q in p]))

    posterior.calibrate(X, y, num_samples=4).save(tmp_path / "m")
    loaded = load(tmp_path / "m", net=net(width) if make_model is network else None, classes=[Waiting])
    first, second = (scores.summary(q.predict(X[:4], 4, seed=0), y[:4]) for q in (posterior, loaded))
    assert first == pytest.approx(second)
    assert torch.tensor(list(first.values())).isfinite().all()


@pytest.mark.parametrize("name", ["student_t", "categorical"])
def test_the_collapsed_guide_names_the_one_that_suits(name):
    with pytest.raises(ValueError, match="FactorisedGuide"):
        VSSGPGuide(spectral(2, name))
