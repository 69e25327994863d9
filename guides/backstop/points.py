"""Inducing points that stand in for the training rows, but are none of them."""

import torch
from torch import Tensor

from pyrobcnn.models.gp.covariance import Covariance

_NEIGHBOURS = 8
_FEW_ROWS = 200
_MOST_ROWS = 1024  # that the points are chosen to explain
_FEWEST_CANDIDATES = 768
_UNEXPLAINED = 0.01  # of the noise's variance, that the points may leave of f's
_LEAST_UNEXPLAINED = 1e-8  # of f's variance, below which jitter takes over


def inducing_points(covariance: Covariance, x: Tensor, noise: float, most: int) -> Tensor:
    """Choose points by a pivoted Cholesky factorisation, with the current random stream.

    Each step picks a row, in proportion to the variance of f that is still unexplained there, and takes the
    candidate that explains most of it.

    Args:
        covariance: The prior's, which is averaged over its particles.
        x: The rows, [N, Q].
        noise: The noise's variance. The choice ends once what is unexplained is negligible beside that.
        most: Or once there are so many points.

    Returns:
        [M, Q].
    """
    x = x.unique(dim=0)
    x = x[torch.randperm(len(x))]
    count = max(_FEWEST_CANDIDATES, 2 * most)
    candidates = _drawn_nearby(x, count)
    both = torch.cat([candidates, x[:_MOST_ROWS]])
    kernel = covariance(both, candidates).mean(0).cpu()
    unexplained = covariance.diagonal(both).mean(0).cpu()
    least = _LEAST_UNEXPLAINED * float(unexplained.max())
    negligible = max(_UNEXPLAINED * min(noise, float(unexplained.max())), least)

    factor = kernel.new_zeros(most, len(both))
    chosen: list[int] = []
    while len(chosen) < most and unexplained[count:].max() > negligible and unexplained[:count].max() > least:
        earlier = factor[: len(chosen)]
        row = count + int(unexplained[count:].multinomial(1))
        shared = kernel[row] - earlier[:, row] @ earlier[:, :count]
        gains = (shared**2 / unexplained[:count]).masked_fill(unexplained[:count] <= least, -1)
        pivot = int(gains.argmax())
        column = (kernel[:, pivot] - earlier[:, pivot] @ earlier) / unexplained[pivot].sqrt()
        factor[len(chosen)] = column
        unexplained = (unexplained - column**2).clamp_min(0)
        chosen.append(pivot)
    return candidates[chosen]


def _drawn_nearby(x: Tensor, count: int) -> Tensor:
    """Points from a Gaussian for each row, with the covariance of the eight rows nearest to it.

    Its mean is theirs too. But among few rows most stand alone, and that mean would be far from them. So
    there it is the row, and a draw lies about as far from that as its neighbours do.
    """
    size = min(_NEIGHBOURS, len(x))
    neighbours = torch.cdist(x[:count], x).topk(size, largest=False).indices
    groups = x[neighbours[torch.arange(count) % len(neighbours)]]
    means = groups.mean(1, keepdim=True)
    centres = groups[:, :1] if len(x) <= _FEW_ROWS else means
    standard = torch.randn(count, 1, size, dtype=x.dtype, device=x.device)
    return (centres + standard @ (groups - means) / size**0.5)[:, 0]
