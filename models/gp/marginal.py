"""The log marginal likelihood of a few hundred rows, in plain torch and for many kernels at once."""

import math

import torch
from torch import Tensor


def log_marginal(kernel: Tensor, y: Tensor, noise: Tensor, weights: Tensor) -> Tensor:
    """log ∫ Πₙ N(yₙ | fₙ, noiseₙ)^wₙ N(f | 0, kernel) df. Leading dimensions broadcast.

    Its gradient in the targets' covariance C is (ααᵀ − C⁻¹)/2, where α = C⁻¹y. That is written out, since it
    costs a third of differentiating the Cholesky factor.

    Args:
        kernel: The prior covariance of f, [..., N, N].
        y: The targets, [..., N].
        noise: Their variances about f, [..., N] or [..., 1].
        weights: How many times each row counts, [N].

    Returns:
        [...], with −∞ where C cannot be factorised.
    """
    covariance = kernel + torch.diag_embed(noise / weights)
    root, failed = torch.linalg.cholesky_ex(covariance.detach())
    alpha = torch.cholesky_solve(y[..., None], root)
    misfit = (y * alpha[..., 0]).sum(-1)
    log_determinant = 2 * root.diagonal(dim1=-2, dim2=-1).log().sum(-1)
    value = -(misfit + log_determinant + len(weights) * math.log(2 * math.pi)) / 2
    value = value + weighting_constants(noise, weights).sum(-1)
    if failed.any():
        return value.masked_fill(failed > 0, -math.inf)
    if not covariance.requires_grad:
        return value
    slope = (alpha @ alpha.mT - torch.cholesky_inverse(root)) / 2
    linear = (slope * covariance).sum((-2, -1))
    return value + linear - linear.detach()


def weighting_constants(noise: Tensor, weights: Tensor) -> Tensor:
    """For each row, log N(y | f, noise)ʷ − log N(y | f, noise/w), which depends on neither y nor f."""
    return ((1 - weights) * (2 * math.pi * noise).log() - weights.log()) / 2
