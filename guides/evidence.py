"""Tuning a last layer's Gaussian, with the precision βH + α, by the evidence.

Laplace's estimate of the evidence takes the loss to be quadratic. A classifier's is not: a row that it is
sure of has no curvature, but a steep cost further out. That estimate then picks a prior so wide that its
draws misclassify the training data. The lower bound on the evidence measures what the draws really lose,
and so also finds the factor β by which the curvature H at the mean understates that.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import scipy
import torch
from torch import Tensor

from pyrobcnn.guides.curvature import Spectrum, of_all_processes
from pyrobcnn.likelihoods.base import Likelihood

_MOST_ROWS = 4096
_MOST_VALUES = 2**24


class Seen(NamedTuple):
    """What a pass showed of some rows."""

    features: Tensor  # [N, F]
    f: Tensor  # [N, D]
    y: Tensor
    weights: Tensor  # [N]
    jacobian: Tensor  # of f in the layer's output, [N, D, outputs]. It is empty if they are the same


class Sample:
    """A random choice of the rows that are added, of bounded size."""

    def __init__(self) -> None:
        self.parts: list[Seen] = []
        self.share = 1.0  # the chance that a row is kept

    def add(self, seen: Seen) -> None:
        """Keep a random share of these rows, and halve that share whenever too many are kept."""
        self.parts.append(_thinned(seen, self.share))
        row_size = sum(part[0].numel() for part in seen)
        most = min(_MOST_ROWS, 64 + _MOST_VALUES // row_size)
        if sum(len(part.f) for part in self.parts) > 2 * most:
            self.parts = [_thinned(part, 0.5) for part in self.parts]
            self.share = self.share / 2

    def joined(self) -> Seen:
        """The kept rows, with weights that make them stand for all the rows."""
        seen = Seen(*map(torch.cat, zip(*self.parts, strict=True)))
        return seen._replace(weights=seen.weights / self.share)


def tuned(spectrum: Spectrum, mean: Tensor, seen: Seen, likelihood: Likelihood) -> tuple[float, float]:
    """The α and β that maximise E_q log p(y | w) − KL(q ‖ prior). With Gaussian noise, β is exactly 1."""
    squared_norm = float(mean.square().sum())

    def kl(alpha: float, beta: float) -> float:
        ratios = beta * spectrum.values / alpha
        return (alpha * squared_norm + float((ratios.log1p() - ratios / (1 + ratios)).sum())) / 2

    def laplace_cost(log_alpha: float) -> float:
        alpha = math.exp(log_alpha)
        log_determinant = float((spectrum.values / alpha).log1p().sum())
        return alpha * squared_norm + log_determinant

    start = scipy.optimize.minimize_scalar(laplace_cost, bounds=(-20, 20), method="bounded").x
    if likelihood.gaussian_noise() is not None:
        return math.exp(start), 1.0
    expected_nll = _loss_of_draws(spectrum, mean, seen, likelihood)

    def negative_elbo(logs: Iterable[float]) -> float:
        alpha, beta = map(math.exp, logs)
        return kl(alpha, beta) + expected_nll(alpha, beta)

    simplex = [[start, 1], [start + 2, 1], [start, 3]]
    best = scipy.optimize.minimize(
        negative_elbo,
        simplex[0],
        method="Nelder-Mead",
        bounds=[(-21, 23), (0, 10)],
        options={"initial_simplex": simplex, "xatol": 0.15, "fatol": math.inf},
    )
    return math.exp(best.x[0]), math.exp(best.x[1])


def _loss_of_draws(
    spectrum: Spectrum, mean: Tensor, seen: Seen, likelihood: Likelihood
) -> Callable[[float, float], float]:
    """The expected NLL, always from the same draws. Opposite pairs cancel its slope at the mean."""
    left, right, values = (part.to(mean) for part in spectrum)
    num_draws = min(max(2**16 // mean.numel(), 1), 8)
    standard = mean.new_empty(num_draws, *values.shape).normal_()

    def loss(alpha: float, beta: float) -> float:
        spreads = (beta * values + alpha).rsqrt()
        offsets = (left @ (standard * spreads) @ right.T).reshape(-1, *mean.shape)
        changes = torch.einsum("nf,sof->sno", seen.features, offsets)
        if seen.jacobian.numel():
            changes = torch.einsum("ndo,sno->snd", seen.jacobian, changes)
        draws = torch.cat([seen.f + changes, seen.f - changes])
        terms = torch.stack([likelihood.log_likelihood(f, seen.y) for f in draws]).double().mean(0)
        nll = -terms.nan_to_num(-1e30, neginf=-1e30) @ seen.weights.double()
        return float(of_all_processes(nll))

    return loss


def _thinned(seen: Seen, share: float) -> Seen:
    kept = torch.rand(len(seen.f), device=seen.f.device) < share
    return Seen(*(part[kept] for part in seen))
