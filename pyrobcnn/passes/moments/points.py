"""Fixed points that stand for a Gaussian over f, so that any likelihood can be averaged over it."""

from functools import lru_cache

import torch
from torch import Tensor

from pyrobcnn.passes.moments.unsure import Unsure

NUM_POINTS = 128


def points(f: Unsure) -> Tensor:
    """Equally likely values of f, [NUM_POINTS, N, ...]. A dense layer's outputs keep their covariance."""
    variance = f.total_variance()
    size = f.mean.shape[1:].numel()
    if f.source is None:
        some = _standard(min(size, NUM_POINTS)).to(f.mean)
        standard = some[:, torch.arange(size, device=some.device) % some.shape[1]]
        return f.mean + variance.clamp_min(1e-30).sqrt() * standard.view(-1, 1, *f.mean.shape[1:])
    weight, spread = f.source
    shared = (weight * spread[:, None] @ weight.T).double()
    # The margin keeps a singular covariance from rounding to a negative one.
    diagonal = (1 + 1e-5) * variance.double() + 1e-30
    covariance = shared.diagonal_scatter(diagonal, 0, 1, 2)
    root = torch.linalg.cholesky_ex(covariance).L.to(f.mean)
    return f.mean + (root @ _standard(size).to(root).T).permute(2, 0, 1)


@lru_cache(maxsize=8)
def _standard(size: int) -> Tensor:
    """A Sobol sequence and its mirror image. The covariance is exactly I, or its diagonal if that is all."""
    half = NUM_POINTS // 2
    levels = torch.quasirandom.SobolEngine(size, scramble=True, seed=0).draw(half, dtype=torch.float64)
    ranks = levels.argsort(0).argsort(0)
    normal = torch.special.ndtri((ranks + 0.5).double() / half)
    if size > half:
        normal = normal / normal.square().mean(0).sqrt()
    else:
        left, _, right = torch.linalg.svd(normal, full_matrices=False)
        normal = left @ right * half**0.5
    return torch.cat([normal, -normal])
