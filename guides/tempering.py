"""Sequential Monte Carlo: particles move from a standard normal prior to the posterior, by tempering."""

import math
from collections.abc import Callable

import scipy
import torch
from torch import Tensor

_MOVES = 4  # of Metropolis–Hastings, at each temperature


def tempered(
    log_likelihood: Callable[[Tensor], Tensor], particles: Tensor, advance: Callable[[float], object]
) -> tuple[Tensor, float]:
    """Move draws of the prior, [B, H], to the posterior, and give the log evidence. It needs no gradient."""

    def scored(points: Tensor) -> Tensor:
        return log_likelihood(points).nan_to_num(-1e100, -1e100, -1e100)

    count = len(particles)
    scores = scored(particles)
    left = 1.0  # the power of the likelihood that is still to come
    log_evidence = 0.0
    stride = 0.7
    while left > 0:
        gain = _next_gain(scores, left)
        left -= gain
        log_weights = gain * scores
        log_evidence = log_evidence + float(log_weights.logsumexp(0)) - math.log(count)
        weights = log_weights.softmax(0)
        centre, root = _fitted_gaussian(particles, weights)

        kept = _systematic_resample(weights)
        particles = particles[kept]
        scores = scores[kept]
        for _ in range(_MOVES):
            # This proposal leaves the particles' own Gaussian as it is, so long strides are often taken.
            old = torch.linalg.solve_triangular(root, (particles - centre).T, upper=False).T
            new = math.sqrt(1 - stride**2) * old + stride * torch.randn_like(old)
            proposed = centre + new @ root.T
            proposed_scores = scored(proposed)
            log_ratio = (particles**2 - proposed**2 + new**2 - old**2).sum(1) / 2
            log_acceptance = log_ratio + (1 - left) * (proposed_scores - scores)
            accepted = torch.rand_like(scores).log() < log_acceptance
            particles = torch.where(accepted[:, None], proposed, particles)
            scores = torch.where(accepted, proposed_scores, scores)
            acceptance_rate = float(accepted.double().mean())
            stride = min(stride * math.exp(acceptance_rate - 0.35), 1.0)
        advance(1)
    return particles, log_evidence


def _fitted_gaussian(particles: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The particles' weighted mean, and the Cholesky factor of their covariance, a little inflated."""
    centre = weights @ particles
    offsets = particles - centre
    covariance = (offsets.T * weights) @ offsets
    ridge = (0.1 * covariance.diag() + 1e-10).diag()
    return centre, torch.linalg.cholesky(1.1 * covariance + ridge)


def _systematic_resample(weights: Tensor) -> Tensor:
    """The positions of the particles that survive, each about as often as its weight says."""
    count = len(weights)
    levels = (torch.arange(count) + torch.rand(())) / count
    return torch.searchsorted(weights.cumsum(0), levels).clamp_max(count - 1)


def _next_gain(scores: Tensor, most: float) -> float:
    """The power of the likelihood that leaves an effective sample size of half the particles."""

    def excess(log_gain: float) -> float:
        weights = (math.exp(log_gain) * scores).softmax(0)
        effective_size = float(1 / weights.square().sum())
        return effective_size - len(scores) / 2

    if excess(math.log(most)) >= 0:
        return most
    return math.exp(scipy.optimize.brentq(excess, -300, math.log(most), xtol=0.01))
