"""Small models, data and assertions that several test files share."""

from functools import partial

import numpy as np
import torch
from pyro.distributions import Exponential
from torch import nn

from pyrobcnn import fit
from pyrobcnn.guides import (
    BernoulliGuide,
    ConcreteGuide,
    FactorisedGuide,
    MeanFieldGuide,
    PointGuide,
    VSSGPGuide,
)
from pyrobcnn.models import MLP, BayesianNetwork, Likelihood, SpectralGP

quiet_fit = partial(fit, progress=False, device="cpu")

NETWORK_GUIDES = {
    "bernoulli": BernoulliGuide,
    "channel": partial(BernoulliGuide, drop_prob=0.2, by="channel", on="input"),
    "adopted": BernoulliGuide.from_dropout,
    "concrete": ConcreteGuide,
    "meanfield": partial(MeanFieldGuide, init_scale=0.1),
    "tempered": partial(MeanFieldGuide, init_scale=0.1, kl_weight=0.1),
    "point": PointGuide,
}


class Waiting(Likelihood):
    def forward(self, f):
        return Exponential((-f).exp()).to_event(1)


def convnet():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(36, 8),
        nn.Tanh(),
        nn.Dropout(0.3),
        nn.Linear(8, 3),
    )


def images(rows=24):
    generator = torch.Generator().manual_seed(1)
    y = torch.arange(rows) % 3
    return torch.randn(rows, 2, 5, 5, generator=generator) + y[:, None, None, None] - 1, y


def classifier(guide="bernoulli", rows=24):
    torch.manual_seed(0)
    model = BayesianNetwork(convnet(), "categorical", rows)
    return model, NETWORK_GUIDES[guide](model)


def regressor(guide=BernoulliGuide, widths=(16,), likelihood="gaussian", outputs=1):
    torch.manual_seed(0)
    model = BayesianNetwork(MLP(1, outputs, widths=widths), likelihood)
    return model, guide(model)


def assert_same_mean(a, b, standard_errors=4.5):
    """Two sets of independent draws, stacked along dimension 0, agree in the mean."""
    a, b = a.double(), b.double()
    error = (a.var(0) / len(a) + b.var(0) / len(b)).sqrt()
    assert ((a.mean(0) - b.mean(0)).abs() <= standard_errors * error + 1e-5).all()


def assert_same_moments(a, b):
    assert_same_mean(a, b)
    assert_same_mean((a - a.mean(0)) ** 2, (b - b.mean(0)) ** 2)


def assert_gaussian(draws, mean, covariance):
    """Draws, [T, N], have that mean and covariance, within their standard errors."""
    draws, mean, covariance = (torch.as_tensor(part).double() for part in (draws, mean, covariance))
    centred = draws - mean
    assert_same_mean(centred, torch.zeros(2, *mean.shape))
    assert_same_mean(centred[:, :, None] * centred[:, None], covariance.expand(2, -1, -1))


def assert_samples_agree(predictor, x, count=1500, *, is_warped=False):
    """New targets, and functions, have the moments that `predict` gives.

    Its own Monte Carlo error is measured from several predictions. For warped targets, `epistemic_std` is the
    latent's share of the variance, which only approximates the spread of the functions.
    """
    targets, functions = (predictor.sample(x, count, noise=noise, seed=0).double() for noise in (True, False))
    predictions = [predictor.predict(x, count // 5, seed=seed) for seed in range(1, 11)]

    def predicted(name):
        return torch.stack([getattr(prediction, name) for prediction in predictions]).double()

    if hasattr(predictions[0], "probs"):
        probs = predicted("probs")
        assert_same_mean(nn.functional.one_hot(targets.long(), probs.shape[2]).movedim(-1, 2), probs)
        assert_same_mean(functions, probs)
        entropy = torch.special.entr(functions).sum(2)
        assert_same_mean(entropy, predicted("entropy") - predicted("mutual_information"))
        return
    for draws, spread in ((targets, "std"), (functions, "epistemic_std")):
        assert_same_mean(draws, predicted("mean"))
        if spread == "std" or not is_warped:
            assert_same_mean((draws - draws.mean(0)) ** 2, predicted(spread) ** 2)


def assert_same_state(a, b):
    """Two posteriors hold bit-identical tensors."""
    for first, second in ((a.model, b.model), (a.guide, b.guide)):
        torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


def table(rows=24):
    """Two inputs and two targets, in units that are not standard."""
    generator = torch.Generator().manual_seed(1)
    x, noise = torch.randn(2, rows, 2, generator=generator, dtype=torch.float64)
    return 3 + 2 * x, 5 + 3 * (x.sin() + 0.3 * x.flip(1) + 0.2 * noise)


GP_CASES = {
    "vssgp": ({"linear_mean": True}, VSSGPGuide),
    "vssgp arcs": (
        {"kernel": "spectral_mixture", "num_components": 2},
        partial(VSSGPGuide, phases="uniform"),
    ),
    "ssgp": ({}, partial(VSSGPGuide, frequencies="point")),
    "rff": ({"features": "tanh"}, partial(VSSGPGuide, frequencies="fixed")),
    "vssgp matern": ({"kernel": "matern52"}, VSSGPGuide),
    "fvssgp trend": ({"trend": True, "kernel": "matern32"}, FactorisedGuide),
    "fvssgp": ({}, FactorisedGuide),
    "fvssgp relu": ({"features": "relu"}, FactorisedGuide),
    "fvssgp tanh": ({"features": "tanh"}, FactorisedGuide),
    "classifier": ({"likelihood": "categorical"}, partial(FactorisedGuide, phases="uniform")),
}


def gp_case(name):
    torch.manual_seed(0)
    (options, make_guide), (x, y) = GP_CASES[name], table()
    y = (y[:, 0] > 5).long() if "likelihood" in options else y
    model = SpectralGP(2, 2, num_features=6, num_data=len(x), **options)
    guide = make_guide(model)
    guide.start(x, y)
    if isinstance(guide, FactorisedGuide):
        guide.a_loc.data.normal_(std=0.5)
    return model, guide, x, y


def assert_covers(inside, level, training_rows=None, standard_errors=3):
    """The share of rows that are `inside` is `level`, within the noise of those and the training rows."""
    inside = torch.as_tensor(np.array(inside)).double()
    variance = level * (1 - level) * (1 / inside.numel() + (1 / training_rows if training_rows else 0))
    assert abs(inside.mean() - level) <= standard_errors * variance**0.5
