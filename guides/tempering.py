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
    """From draws of the prior [B, H], draws of the posterior and the log evidence. It needs no gradient."""

    def scored(points: Tensor) -> Tensor:
        return log_likelihood(points).nan_to_num(-1e100, -1e100, -1e100)

    scores, left, log_evidence, stride = scored(particles), 1.0, 0.0, 0.7
    while left > 0:
        gain = _next_gain(scores, left)
        left, log_evidence = (
            left - gain,
            log_evidence + float((gain * scores).logsumexp(0)) - math.log(len(scores)),
        )
        weights = (gain * scores).softmax(0)
        centre = weights @ particles
        covariance = (particles - centre).T * weights @ (particles - centre)
        root = torch.linalg.cholesky(1.1 * covariance + (0.1 * covariance.diag() + 1e-10).diag())
        kept = torch.searchsorted(
            weights.cumsum(0), (torch.arange(len(scores)) + torch.rand(())) / len(scores)
        )
        particles, scores = (part[kept.clamp_max(len(scores) - 1)] for part in (particles, scores))
        for _ in range(_MOVES):
            # This proposal leaves the particles' own Gaussian as it is, so long strides are often taken.
            old = torch.linalg.solve_triangular(root, (particles - centre).T, upper=False).T
            new = math.sqrt(1 - stride**2) * old + stride * torch.randn_like(old)
            proposed = centre + new @ root.T
            proposed_scores = scored(proposed)
            log_ratio = (particles**2 - proposed**2 + new**2 - old**2).sum(1) / 2
            taken = torch.rand_like(scores).log() < log_ratio + (1 - left) * (proposed_scores - scores)
            particles, scores = (
                proposed.where(taken[:, None], particles),
                proposed_scores.where(taken, scores),
            )
            stride = min(stride * math.exp(float(taken.double().mean()) - 0.35), 1.0)
        advance(1)
    return particles, log_evidence


def _next_gain(scores: Tensor, most: float) -> float:
    """The power of the likelihood that leaves the particles worth half their number."""

    def excess(log_gain: float) -> float:
        return float(1 / (math.exp(log_gain) * scores).softmax(0).square().sum()) - len(scores) / 2

    if excess(math.log(most)) >= 0:
        return most
    return math.exp(scipy.optimize.brentq(excess, -300, math.log(most), xtol=0.01))
