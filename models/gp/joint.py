"""Joint draws from a Gaussian posterior over rows. P counts the posteriors, and S the draws of each."""

import torch
from gpytorch.distributions import MultivariateNormal
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

_JITTER = 1e-10  # of the targets' variance


def draw_function(posterior: MultivariateNormal, standard: Tensor) -> Tensor:
    """Draw f = μ + Lε at the posterior's last N rows, from ε, [S, P, N].

    Any rows before them are the same rows again, with a gradient. f then has the gradient of the GP's mean
    given the drawn values, which is the slope of the drawn curve. That of Lε would mix the rows.
    """
    mean, covariance = _batched(posterior)
    num_rows = standard.shape[-1]
    standard = standard.permute(1, 2, 0)
    root = _root(covariance[:, -num_rows:, -num_rows:])
    f = mean[:, -num_rows:, None] + root @ standard
    if mean.shape[1] > num_rows:
        weights = torch.linalg.solve_triangular(root.mT, standard, upper=True)
        interpolated = mean[:, :num_rows, None] + covariance[:, :num_rows, num_rows:] @ weights
        f = f + (interpolated - interpolated.detach())
    return f.permute(2, 0, 1)


def draw_in_sets(posterior: MultivariateNormal, standard: Tensor) -> Tensor:
    """Draw f = μ + Lε for each set of q consecutive rows alone, all from one ε, [S, P, q].

    Returns:
        [S, P, N]. A set's values, and so their gradient, depend on no other set's rows.
    """
    mean, covariance = _batched(posterior)
    num_posteriors, size = standard.shape[1:]
    num_sets = mean.shape[1] // size
    blocks = covariance.reshape(num_posteriors, num_sets, size, num_sets, size)
    roots = _root(blocks.diagonal(dim1=1, dim2=3).movedim(-1, 1))
    return mean + torch.einsum("pbij,spj->spbi", roots, standard).flatten(2)


def _batched(posterior: MultivariateNormal) -> tuple[Tensor, Tensor]:
    (num_rows,) = posterior.event_shape
    return posterior.mean.reshape(-1, num_rows), posterior.covariance_matrix.reshape(-1, num_rows, num_rows)


def _root(covariance: Tensor) -> Tensor:
    """The covariance of nearby points is close to singular, so its root needs jitter."""
    jitter = _JITTER * torch.eye(covariance.shape[-1]).to(covariance)
    return psd_safe_cholesky(covariance + jitter, jitter=_JITTER, max_tries=10)
