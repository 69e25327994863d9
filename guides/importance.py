"""Adaptive multiple importance sampling (Cornuet and others, 2012), for G posteriors with one prior.

All of them weigh the same bank of points, which grows towards them a round at a time. The prior is a
standard normal in H dimensions, and no gradient is needed.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import MultivariateNormal
from torch.quasirandom import SobolEngine

from pyrobcnn.seeding import Stream, fresh_seed

ROUND = 128  # points
_ENOUGH = 40.0  # effective points, for the median posterior
_FITTED = 24.0  # effective points, to which a posterior is tempered before a proposal is fitted to it
_MOST_CENTRES = 32
_EM_STEPS = 3  # more would trust the shared prior further than forecasts bear out


class Bank(NamedTuple):
    """B points, with the log density of the mixture of all the proposals that they were drawn from."""

    points: Tensor  # [B, H]
    log_proposal: Tensor  # [B]

    def log_ratios(self, loc: Tensor | float = 0.0, scale: Tensor | float = 1.0) -> Tensor:
        """Of a Gaussian prior to the proposal, [B]."""
        log_prior = torch.distributions.Normal(loc, scale).log_prob(self.points).sum(1)
        return log_prior - self.log_proposal


def adapted_bank(
    log_likelihood: Callable[[Tensor], Tensor], size: int, least_rounds: int, most_rounds: int, stream: Stream
) -> Bank:
    """Grow a bank until most of the posteriors have enough effective points.

    Args:
        log_likelihood: From a round's points, [ROUND, H], to their log-likelihoods, [G, ROUND].
        size: H.
        least_rounds: Of points.
        most_rounds: The most that can be afforded.
        stream: Where the draws come from.
    """
    proposals = [(torch.zeros(1, size, dtype=torch.float64), torch.eye(size, dtype=torch.float64))]
    points = []
    scores = []
    for count in range(1, most_rounds + 1):
        centres, root = proposals[-1]
        with stream:
            seed = fresh_seed()
        levels = SobolEngine(size, scramble=True, seed=seed).draw(ROUND, dtype=torch.float64)
        standard = torch.special.ndtri(levels.clamp(1e-6, 1 - 1e-6))
        points.append(centres[torch.arange(ROUND) % len(centres)] + standard @ root.T)
        scores.append(log_likelihood(points[-1]))

        every = torch.cat(points)
        log_densities = torch.stack([_log_mixture(every, *proposal) for proposal in proposals])
        bank = Bank(every, log_densities.logsumexp(0) - math.log(count))
        log_weights = torch.cat(scores, 1) + bank.log_ratios()
        if count >= least_rounds and effective_size(log_weights).median() >= _ENOUGH:
            break
        with stream:
            proposals.append(_fitted(every, log_weights))
    return bank


def empirical_prior(bank: Bank, log_likelihoods: Tensor, weight: float) -> tuple[Tensor, Tensor]:
    """The independent Gaussians under which G sets of data are likeliest, by EM.

    Args:
        bank: The points.
        log_likelihoods: Theirs, [G, B].
        weight: How many sets of data the standard normal counts for.

    Returns:
        The means and the standard deviations, each [H].
    """
    count = len(log_likelihoods)
    loc = torch.zeros_like(bank.points[0])
    scale = torch.ones_like(loc)
    for _ in range(_EM_STEPS):
        masses = (log_likelihoods + bank.log_ratios(loc, scale)).softmax(1).sum(0)
        loc = masses @ bank.points / (count + weight)
        scale = ((masses @ (bank.points - loc) ** 2 + weight * (1 + loc**2)) / (count + weight)).sqrt()
    return loc, scale


def effective_size(log_weights: Tensor) -> Tensor:
    """Kish's, along the last dimension."""
    return 1 / log_weights.softmax(-1).square().sum(-1)


def systematic_resample(log_weights: Tensor, count: int) -> Tensor:
    """That many positions in each row of [G, B], shuffled, each about as often as its weight says."""
    shape = (len(log_weights), count)
    levels = (torch.rand(shape).argsort(1) + torch.rand(len(log_weights), 1, dtype=torch.float64)) / count
    return torch.searchsorted(log_weights.softmax(1).cumsum(1), levels).clamp_max(log_weights.shape[1] - 1)


def _log_mixture(points: Tensor, centres: Tensor, root: Tensor) -> Tensor:
    log_densities = MultivariateNormal(centres, scale_tril=root).log_prob(points[:, None])
    return log_densities.logsumexp(1) - math.log(len(centres))


def _fitted(points: Tensor, log_weights: Tensor) -> tuple[Tensor, Tensor]:
    """A Gaussian at each of some of the posteriors, with their mean covariance: the centres and its root."""
    count = min(len(log_weights), _MOST_CENTRES)
    weights = _tempered(log_weights[torch.randperm(len(log_weights))[:count]])
    centres = weights @ points
    offsets = points - centres[:, None]
    covariance = torch.einsum("gb,gbi,gbj->ij", weights, offsets, offsets) / count
    doubt = 1 / (1 + effective_size(weights.log()).sum() / (2 * points.shape[1]))  # in its correlations
    covariance = 1.2 * torch.lerp(covariance, covariance.diag().diag(), doubt)
    return centres, torch.linalg.cholesky(covariance + 1e-6 * torch.eye(len(covariance)))


def _tempered(log_weights: Tensor) -> Tensor:
    """The weights of each row, to the highest power up to 1 that leaves enough effective points."""
    low = torch.full((len(log_weights), 1), -30.0, dtype=torch.float64)
    high = torch.zeros_like(low)
    for _ in range(14):
        middle = (low + high) / 2
        is_enough = effective_size(middle.exp() * log_weights)[:, None] >= _FITTED
        low = torch.where(is_enough, middle, low)
        high = torch.where(is_enough, high, middle)
    return (low.exp() * log_weights).softmax(1)
