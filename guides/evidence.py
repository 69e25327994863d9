"""Tuning Laplace's Gaussian, with the precision βH + α, by the evidence.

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

from pyrobcnn.guides.curvature import of_all_processes
from pyrobcnn.likelihoods.base import Likelihood

# From α and β to how far some draws of the weights move f, [draws, N, D]. They are always the same draws.
Changes = Callable[[float, float], Tensor]


class Tuning(NamedTuple):
    """What tuning needs to know of some weights. Their unit is their prior's scale, so α = 1 keeps that."""

    values: Tensor  # the eigenvalues of H
    offset: Tensor  # of the weights from the prior's mean
    cost: Callable[[float], float]  # from α to −2 times Laplace's estimate, up to a constant
    draws: Callable[[], Changes]
    f: Tensor  # of some rows, [N, D]
    y: Tensor
    weights: Tensor  # that make those rows stand for all, [N]


def tuned(tuning: Tuning, likelihood: Likelihood, *, keep_prior: bool) -> tuple[float, float]:
    """The α and β that maximise E_q log p(y | w) − KL(q ‖ prior). With Gaussian noise, β is exactly 1."""
    squared_norm = float(tuning.offset.square().sum())
    # A prior that is narrower than the trained weights themselves cannot be theirs.
    narrowest = min(max(math.log(tuning.offset.numel() / (squared_norm + 1e-30)), -19), 20)
    start = 0.0 if keep_prior else _lowest(lambda log_alpha: tuning.cost(math.exp(log_alpha)), -20, narrowest)
    if likelihood.gaussian_noise() is not None:
        return math.exp(start), 1.0
    changes = tuning.draws()

    def negative_elbo(logs: Iterable[float]) -> float:
        alpha, beta = map(math.exp, logs)
        ratios = beta * tuning.values / alpha
        kl = (alpha * squared_norm + float((ratios.log1p() - ratios / (1 + ratios)).sum())) / 2
        return kl + _expected_nll(tuning, likelihood, changes(alpha, beta))

    if keep_prior:
        return 1.0, math.exp(_lowest(lambda log_beta: negative_elbo([0, log_beta]), 0, 10))
    simplex = [[start, 1], [start + 2, 1], [start, 3]]
    best = scipy.optimize.minimize(
        negative_elbo,
        simplex[0],
        method="Nelder-Mead",
        bounds=[(-21, 23), (0, 10)],
        options={"initial_simplex": simplex, "xatol": 0.15, "fatol": math.inf},
    )
    return math.exp(best.x[0]), math.exp(best.x[1])


def _expected_nll(tuning: Tuning, likelihood: Likelihood, changes: Tensor) -> float:
    """Opposite pairs of draws cancel its slope at the mean."""
    draws = torch.cat([tuning.f + changes, tuning.f - changes])
    terms = torch.stack([likelihood.log_likelihood(f, tuning.y) for f in draws]).double().mean(0)
    nll = -terms.nan_to_num(-1e30, neginf=-1e30) @ tuning.weights.double()
    return float(of_all_processes(nll))


def _lowest(function: Callable[[float], float], low: float, high: float) -> float:
    return scipy.optimize.minimize_scalar(function, bounds=(low, high), method="bounded").x
