"""Linear regression under a horseshoe prior, by Gibbs sampling, for all the folds at once.

Each coefficient is N(0, τ²λ²), with half-Cauchy τ and λ. So a few large ones escape the shrinkage, and
the doubt about the noise and the amount of shrinkage reaches the error bars.
The sampler is that of Makalic and Schmidt.
"""

import math

import torch
from torch import Tensor

from pyrobcnn.estimators.candidate import Candidate
from pyrobcnn.estimators.folds import Folds
from pyrobcnn.inference.posterior import Posterior
from pyrobcnn.inference.units import Units
from pyrobcnn.likelihoods.heteroscedastic import raw_noise
from pyrobcnn.models import MLP, BayesianNetwork
from pyrobcnn.seeding import seeded

_WARM_UP, _DRAWS, _THINNING = 150, 100, 2
_MOST_GREEDY = 20
_MOST_ROWS, _MOST_WORK = 1000, 1e8


def suits(folds: Folds) -> bool:
    few, many = sorted(folds.x.shape)
    return len(folds.x) <= _MOST_ROWS and few**2 * many <= _MOST_WORK


def train(folds: Folds, units: Units, seed: int) -> Candidate:
    x, y = units.inputs(folds.x), units.targets(folds.y)
    weights = folds.weights * torch.cat([torch.ones_like(folds.held[:, :1]), 1 - folds.held], 1).T
    with seeded(seed, torch.device("cpu")):
        slopes, intercepts, noise = (
            torch.stack(parts, 2) for parts in zip(*(_sample(x, c, weights) for c in y.T), strict=True)
        )
        # The second half of the outputs holds each draw's own noise level.
        model = BayesianNetwork(MLP(x.shape[1], 2 * y.shape[1], widths=[]), "heteroscedastic").double()
    weight, bias = torch.cat([slopes, 0 * slopes], 2), torch.cat([intercepts, raw_noise(noise)], 2)
    posteriors = []
    for chain in range(len(weights)):
        posteriors.append(
            Posterior.from_samples(model, {"net.out.weight": weight[chain], "net.out.bias": bias[chain]})
        )
        posteriors[-1].units = units
    return Candidate(posteriors[0], posteriors[1:])


def _sample(x: Tensor, y: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One chain for each row of `weights`. Gives slopes [chains, draws, Q], intercepts and noise levels."""
    size, num_inputs = weights.sum(1, keepdim=True), x.shape[1]
    x_mean, y_mean = weights @ x / size, weights @ y[:, None] / size
    design, target = weights.sqrt()[..., None] * (x - x_mean[:, None]), weights.sqrt() * (y - y_mean)
    gram = design.mT @ design if num_inputs <= len(x) else None
    typical = 1 / num_inputs  # the scale of τ's prior
    shared, shared_rate = torch.full_like(size, typical**2), torch.full_like(size, typical**-2)
    slopes, variance = _greedy_start(design, target, size)
    # In a wide table many tiny slopes can take the place of the noise, so its prior is worth more rows there.
    prior_rows = (size / 4 * (num_inputs / size).clamp_max(1) ** 2).clamp_min(2)
    guess = prior_rows * variance
    local = 1 + slopes.square() / shared  # λ²
    local_rate, kept = torch.ones_like(local), []  # the mixing variable that makes λ half-Cauchy
    for sweep in range(_WARM_UP + _DRAWS * _THINNING):
        slopes = _slopes(design, gram, target, (shared * local).clamp(1e-14, 1e4), variance)
        squares = (target - (design @ slopes[..., None])[..., 0]).square().sum(1, keepdim=True)
        variance = _inverse_gamma((size - 1 + prior_rows) / 2, (squares + guess) / 2)
        local = _inverse_gamma(1.0, 1 / local_rate + slopes.square() / (2 * shared))
        shared = _inverse_gamma(
            (num_inputs + 1) / 2, 1 / shared_rate + (slopes.square() / local).sum(1, keepdim=True) / 2
        )
        local_rate, shared_rate = (
            _inverse_gamma(1.0, 1 + 1 / local),
            _inverse_gamma(1.0, typical**-2 + 1 / shared),
        )
        if sweep >= _WARM_UP and sweep % _THINNING == 0:
            intercept = (
                y_mean
                - (slopes * x_mean).sum(1, keepdim=True)
                + (variance / size).sqrt() * torch.randn_like(size)
            )
            kept.append((slopes, intercept[:, 0], variance[:, 0].sqrt()))
    all_slopes, intercepts, noise = (torch.stack(draws, 1) for draws in zip(*kept, strict=True))
    return all_slopes, intercepts, noise


def _greedy_start(design: Tensor, target: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
    """Slopes and noise from forward selection. From zero, a chain is slow to find a few among many."""
    chains, _, num_inputs = design.shape
    chosen = torch.zeros(chains, 0, dtype=torch.long)
    slopes = best = design.new_zeros(chains, num_inputs)
    lowest, variance = torch.full_like(size, torch.inf), torch.ones_like(size)
    for count in range(min(int(size.min()) // 4, num_inputs, _MOST_GREEDY) + 1):
        residual = target - (design @ slopes[..., None])[..., 0]
        left = residual.square().sum(1, keepdim=True) / (size - count - 1).clamp_min(1) + 1e-6 + (size < 3)
        cost = size * left.log() + count * (size.log() + 2 * math.log(num_inputs))  # the extended BIC
        best, variance = torch.where(cost < lowest, slopes, best), torch.where(cost < lowest, left, variance)
        lowest = lowest.minimum(cost)
        matches = (residual[:, None] @ design)[:, 0].abs() / design.norm(dim=1).clamp_min(1e-12)
        chosen = torch.cat([chosen, matches.argmax(1, keepdim=True)], 1)
        columns = design.take_along_dim(chosen[:, None], 2)
        slopes = (0 * slopes).scatter_add(1, chosen, (torch.linalg.pinv(columns) @ target[..., None])[..., 0])
    return best, variance


def _slopes(design: Tensor, gram: Tensor | None, target: Tensor, prior: Tensor, variance: Tensor) -> Tensor:
    """A draw from the prior, corrected by the data, through whichever of two systems is smaller."""
    drawn = prior.sqrt() * torch.randn_like(prior)
    misses = (
        target[..., None]
        - design @ drawn[..., None]
        - (variance.sqrt() * torch.randn_like(target))[..., None]
    )
    if gram is not None:
        return (
            drawn + torch.linalg.solve(gram + torch.diag_embed(variance / prior), design.mT @ misses)[..., 0]
        )
    covariance = (design * prior[:, None]) @ design.mT + torch.diag_embed(variance.expand_as(target))
    return drawn + prior * (design.mT @ torch.linalg.solve(covariance, misses))[..., 0]


def _inverse_gamma(shape: Tensor | float, scale: Tensor) -> Tensor:
    gamma = torch.distributions.Gamma(shape + 0 * scale, 1.0, validate_args=False)
    return (scale / gamma.sample()).clamp(1e-30, 1e30)
