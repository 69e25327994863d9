"""Estimating the evidence's lower bound by Monte Carlo."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyrobcnn.likelihoods.base import Likelihood
from pyrobcnn.likelihoods.categorical import CategoricalLikelihood
from pyrobcnn.likelihoods.hinge import HingeLikelihood
from pyrobcnn.progress import progress_bar

_ROWS_IN_A_ROUND = 2**16  # over all its draws
_MOST_ROUNDS = 32
_NATS = 0.03  # the standard error that is small enough,
_SHARE = 1e-3  # or this share of the bound, if that is more


def check_is_density(likelihood: Likelihood) -> None:
    """Raise if training maximises something other than log p(y | f), so that there is no evidence."""
    is_adjusted = isinstance(likelihood, CategoricalLikelihood) and (
        likelihood.label_smoothing > 0 or likelihood.class_weights is not None
    )
    if is_adjusted or isinstance(likelihood, HingeLikelihood):
        raise ValueError(
            "The hinge loss, label smoothing and class weights are losses and not likelihoods, so this model "
            "has no evidence. Train it with likelihood='categorical', or compare scores on held-out rows."
        )


def averaged(draw: Callable[[int], Tensor], num_rows: int) -> Tensor:
    """Average estimates of the bound, in rounds, until their standard error is small.

    Args:
        draw: Makes that many independent estimates, [T].
        num_rows: How many rows each of them has to run.
    """
    size = min(max(_ROWS_IN_A_ROUND // num_rows, 4), 256)
    rounds = []
    with progress_bar("evidence", unit="draw", brief=True) as bar:
        for _ in range(_MOST_ROUNDS):
            rounds.append(draw(size))
            bar.update(size)
            estimates = torch.cat(rounds)
            standard_error = estimates.std() / len(estimates) ** 0.5
            if standard_error <= max(_NATS, _SHARE * abs(float(estimates.mean()))):
                break
    return estimates.mean()


def log_likelihoods(likelihood: Likelihood, f: Tensor, y: Tensor) -> Tensor:
    """log p(y | f) of all N rows together, for each of the draws f, [T, N, ...]. It is [T], in float64."""
    targets = y.expand(len(f), *y.shape).flatten(0, 1)
    return likelihood.log_likelihood(f.flatten(0, 1), targets).view(f.shape[:2]).double().sum(1)
