"""A sparse linear model for each fold of a small table."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pyrobcnn.estimators.tables.candidate import Candidate
from pyrobcnn.likelihoods.heteroscedastic import raw_noise
from pyrobcnn.models import MLP, BayesianNetwork
from pyrobcnn.prediction.posterior import Posterior
from pyrobcnn.prediction.units import Units
from pyrobcnn.seeding import Stream
from pyrobcnn.training.folds import Folds
from pyrobcnn.training.horseshoe import sample_horseshoe

_MOST_ROWS = 1000
_MOST_WORK = 1e8  # operations in a sweep of one chain


def suits(folds: Folds) -> bool:
    """Whether the table is small enough for Gibbs sampling."""
    few, many = sorted(folds.x.shape)
    return len(folds.x) <= _MOST_ROWS and few**2 * many <= _MOST_WORK


def train(folds: Folds, units: Units, is_ignored: Tensor, seed: int) -> Candidate:
    """Sample a horseshoe regression for each target: once on all the rows, and once without each fold.

    Args:
        folds: The rows, and which fold holds out each.
        units: How the inputs and the targets are standardised.
        is_ignored: Which inputs it leaves out, [Q].
        seed: Repeats the chains.
    """
    units = replace(units, x_scale=units.x_scale.masked_fill(is_ignored, math.inf))
    x = units.inputs(folds.x)
    y = units.targets(folds.y)
    shares = torch.cat([torch.ones_like(folds.held[:, :1]), 1 - folds.held], 1)
    rng = np.random.default_rng(seed)
    by_target = [sample_horseshoe(x, target, folds.weights * shares.T, rng) for target in y.T]
    with Stream(seed):
        # The second half of the outputs holds each draw's own noise level.
        model = BayesianNetwork(MLP(x.shape[1], 2 * y.shape[1], widths=[]), "heteroscedastic").double()
    slopes, intercepts, noise = (torch.stack(parts, 2) for parts in zip(*by_target, strict=True))
    weights = torch.cat([slopes, torch.zeros_like(slopes)], 2)
    biases = torch.cat([intercepts, raw_noise(noise)], 2)

    posteriors = []
    for weight, bias in zip(weights, biases, strict=True):
        posterior = Posterior.from_samples(model, {"net.out.weight": weight, "net.out.bias": bias})
        posterior.units = units
        posteriors.append(posterior)
    return Candidate(posteriors[0], posteriors[1:])
