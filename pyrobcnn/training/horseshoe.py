"""Linear regression under a horseshoe prior, by Gibbs sampling, with several chains at once.

Each slope β is N(0, τ²λ²), with half-Cauchy τ and λ. So a few large ones escape the shrinkage, and the doubt
about the noise σ and the amount of shrinkage reaches the error bars. The sampler is that of Makalic and
Schmidt, in which the inverse-gamma variables ν and ξ make λ and τ half-Cauchy.

C counts the chains, T the draws, N the rows and Q the inputs.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_WARM_UP = 150
_DRAWS = 100
_THINNING = 2
_MOST_GREEDY = 20


class LinearDraws(NamedTuple):
    """Draws from the posterior."""

    slopes: Tensor  # [C, T, Q]
    intercepts: Tensor  # [C, T]
    noise: Tensor  # σ, [C, T]


def sample_horseshoe(x: Tensor, y: Tensor, weights: Tensor, rng: np.random.Generator) -> LinearDraws:
    """Run one chain for each way of weighing the rows.

    Args:
        x: Standardised inputs, [N, Q].
        y: Standardised targets, [N].
        weights: How many times each chain counts each row, [C, N].
        rng: Where the draws come from.
    """
    num_inputs = x.shape[1]
    size = weights.sum(1, keepdim=True)
    x_mean = weights @ x / size
    y_mean = weights @ y[:, None] / size
    design = weights.sqrt()[..., None] * (x - x_mean[:, None])
    target = weights.sqrt() * (y - y_mean)
    gram = design.mT @ design if num_inputs <= len(x) else None

    beta, sigma2 = _greedy_start(design, target, size)
    # In a wide table many tiny slopes can take the place of the noise, so its prior is worth more rows there.
    prior_rows = (size / 4 * (num_inputs / size).clamp_max(1) ** 2).clamp_min(2)
    prior_squares = prior_rows * sigma2
    tau_scale = 1 / num_inputs
    tau2 = torch.full_like(size, tau_scale**2)
    xi = torch.full_like(size, tau_scale**-2)
    lambda2 = 1 + beta.square() / tau2
    nu = torch.ones_like(lambda2)

    kept = []
    for sweep in range(_WARM_UP + _DRAWS * _THINNING):
        beta = _slopes(design, gram, target, (tau2 * lambda2).clamp(1e-14, 1e4), sigma2, rng)
        squares = _residuals(design, target, beta).square().sum(1, keepdim=True)
        sigma2 = _inverse_gamma(rng, (size - 1 + prior_rows) / 2, (squares + prior_squares) / 2)
        lambda2 = _inverse_gamma(rng, 1.0, 1 / nu + beta.square() / (2 * tau2))
        tau2 = _inverse_gamma(
            rng, (num_inputs + 1) / 2, 1 / xi + (beta.square() / lambda2).sum(1, keepdim=True) / 2
        )
        nu = _inverse_gamma(rng, 1.0, 1 + 1 / lambda2)
        xi = _inverse_gamma(rng, 1.0, tau_scale**-2 + 1 / tau2)
        if sweep >= _WARM_UP and sweep % _THINNING == 0:
            centre = y_mean - (beta * x_mean).sum(1, keepdim=True)
            intercept = centre + (sigma2 / size).sqrt() * _normal(rng, size)
            kept.append((beta, intercept[:, 0], sigma2[:, 0].sqrt()))
    return LinearDraws(*(torch.stack(draws, 1) for draws in zip(*kept, strict=True)))


def _greedy_start(design: Tensor, target: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
    """β and σ² from forward selection. From zero, a chain is slow to find a few slopes among many."""
    num_chains, _, num_inputs = design.shape
    chosen = torch.zeros(num_chains, 0, dtype=torch.long)
    beta = design.new_zeros(num_chains, num_inputs)
    best_beta = beta
    best_sigma2 = torch.ones_like(size)
    lowest = torch.full_like(size, torch.inf)
    for count in range(min(int(size.min()) // 4, num_inputs, _MOST_GREEDY) + 1):
        residuals = _residuals(design, target, beta)
        freedom = (size - count - 1).clamp_min(1)
        sigma2 = residuals.square().sum(1, keepdim=True) / freedom + 1e-6 + (size < 3)
        extended_bic = size * sigma2.log() + count * (size.log() + 2 * math.log(num_inputs))
        best_beta = torch.where(extended_bic < lowest, beta, best_beta)
        best_sigma2 = torch.where(extended_bic < lowest, sigma2, best_sigma2)
        lowest = lowest.minimum(extended_bic)

        matches = (residuals[:, None] @ design)[:, 0].abs() / design.norm(dim=1).clamp_min(1e-12)
        chosen = torch.cat([chosen, matches.argmax(1, keepdim=True)], 1)
        columns = design.take_along_dim(chosen[:, None], 2)
        least_squares = (torch.linalg.pinv(columns) @ target[..., None])[..., 0]
        beta = torch.zeros_like(beta).scatter_add(1, chosen, least_squares)
    return best_beta, best_sigma2


def _slopes(
    design: Tensor,
    gram: Tensor | None,
    target: Tensor,
    prior: Tensor,
    sigma2: Tensor,
    rng: np.random.Generator,
) -> Tensor:
    """A draw from the prior, corrected by the data, through whichever of two systems is smaller."""
    drawn = prior.sqrt() * _normal(rng, prior)
    noise = sigma2.sqrt() * _normal(rng, target)
    misses = (_residuals(design, target, drawn) - noise)[..., None]
    if gram is not None:
        precision = gram + torch.diag_embed(sigma2 / prior)
        return drawn + torch.linalg.solve(precision, design.mT @ misses)[..., 0]
    covariance = (design * prior[:, None]) @ design.mT + torch.diag_embed(sigma2.expand_as(target))
    return drawn + prior * (design.mT @ torch.linalg.solve(covariance, misses))[..., 0]


def _residuals(design: Tensor, target: Tensor, beta: Tensor) -> Tensor:
    return target - (design @ beta[..., None])[..., 0]


def _normal(rng: np.random.Generator, like: Tensor) -> Tensor:
    return torch.from_numpy(rng.standard_normal(like.shape))


def _inverse_gamma(rng: np.random.Generator, shape: Tensor | float, scale: Tensor) -> Tensor:
    gamma = torch.from_numpy(rng.standard_gamma(np.asarray(shape), scale.shape))
    return (scale / gamma).clamp(1e-30, 1e30)
