"""Choosing the precision α of a last layer's prior by the evidence.

Laplace's estimate of the evidence takes the loss to be quadratic. A classifier's is not: a row that it is
sure of has no curvature, but a steep cost further out. That estimate then picks a prior so wide that its
draws misclassify the training data. The lower bound on the evidence measures what the draws really lose.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor

from pyrobcnn.guides.curvature import Spectrum, of_all_processes
from pyrobcnn.likelihoods.base import Likelihood

_MOST_ROWS, _MOST_VALUES = 4096, 2**24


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
        self.parts.append(_thinned(seen, self.share))
        most = min(_MOST_ROWS, 64 + _MOST_VALUES // sum(part[0].numel() for part in seen))
        if sum(len(part.f) for part in self.parts) > 2 * most:
            self.parts, self.share = [_thinned(part, 0.5) for part in self.parts], self.share / 2

    def joined(self) -> Seen:
        """With weights that stand for all the rows."""
        seen = Seen(*map(torch.cat, zip(*self.parts, strict=True)))
        return seen._replace(weights=seen.weights / self.share)


def best_precision(spectrum: Spectrum, mean: Tensor, seen: Seen, likelihood: Likelihood) -> float:
    """It maximises E_q log p(y | w) − KL(q ‖ prior), where q is N(mean, (H + α)⁻¹)."""
    squared_norm, is_quadratic = float(mean.square().sum()), likelihood.gaussian_noise() is not None
    loss_of_draws = None if is_quadratic else _loss_of_draws(spectrum, mean, seen, likelihood)

    def cost(log_precision: float) -> float:
        ratios = spectrum.values / (precision := math.exp(log_precision))
        quadratic_loss = float((ratios / (1 + ratios)).sum()) / 2
        kl = (precision * squared_norm + float(ratios.log1p().sum())) / 2 - quadratic_loss
        return kl + (quadratic_loss if loss_of_draws is None else loss_of_draws(precision))

    return math.exp(minimize_scalar(cost, bounds=(-20, 20), method="bounded", options={"xatol": 0.005}).x)


def _loss_of_draws(
    spectrum: Spectrum, mean: Tensor, seen: Seen, likelihood: Likelihood
) -> Callable[[float], float]:
    """The expected NLL for each α, from the same draws. Opposite pairs cancel its slope at the mean."""
    left, right, values = (part.to(mean) for part in spectrum)
    standard = mean.new_empty(min(max(2**17 // mean.numel(), 1), 16), *values.shape).normal_()

    def loss(precision: float) -> float:
        offsets = (left @ (standard * (values + precision).rsqrt()) @ right.T).reshape(-1, *mean.shape)
        changes = seen.features @ offsets.mT
        if seen.jacobian.numel():
            changes = torch.einsum("ndo,sno->snd", seen.jacobian, changes)
        draws = torch.cat([seen.f + changes, seen.f - changes])
        terms = torch.stack([likelihood.log_likelihood(f, seen.y) for f in draws]).double().mean(0)
        return float(of_all_processes(-terms.nan_to_num(-1e30, neginf=-1e30) @ seen.weights.double()))

    return loss


def _thinned(seen: Seen, share: float) -> Seen:
    kept = torch.rand(len(seen.f), device=seen.f.device) < share
    return Seen(*(part[kept] for part in seen))
