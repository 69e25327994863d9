"""Fixed points that stand for the distribution of f, so that any likelihood can be averaged over it."""

from functools import lru_cache

import torch
from torch import Tensor

from pyrobcnn.passes.moments.deviation import Deviation
from pyrobcnn.passes.moments.unsure import Unsure
from pyrobcnn.seeding import Stream

NUM_POINTS = 128
_MOST_PASSES = 16  # backward, if each output takes one
_NUM_PROBES = 4  # backward passes that more outputs than that share


def points(f: Unsure, class_dim: int | None = None) -> Tensor:
    """Equally likely values of f, [NUM_POINTS, N, ...].

    The forward pass gives their mean and their correlations. But it drops the covariance between units, and
    with it most of the variance. So the points take the variance and the skewness that backward passes find.

    Args:
        f: The network's output.
        class_dim: Where f has the logits of a softmax, if it does. One pass then serves all the classes, by
            measuring the leading class's log-odds. Otherwise each output is measured.
    """
    f = f.merged()
    offsets = _offsets(f)
    if f.deviation is None:
        return f.mean + offsets
    if class_dim is None:
        direction = torch.ones_like(f.mean)
        sums = offsets
    else:
        dim = class_dim % f.mean.ndim
        direction = _slope_of_log_odds(f.mean, dim)
        sums = (offsets * direction).sum(1 + dim, keepdim=True)
    assumed = sums.square().mean(0).clamp_min(1e-30)
    variance, skewness = _measured(f, f.deviation, direction, assumed)
    # Cornish and Fisher bend a standard s to s + skewness (s² − 1) / 6. Skewness comes from noise that scales
    # with the activations, so the other classes' offsets are scaled alike.
    standard = sums * assumed.rsqrt()
    scales = 1 + standard * (skewness / 6).clamp(-0.5, 0.5)
    offsets = offsets * scales
    bent = (standard * scales).var(0, correction=0).clamp_min(1)
    gain = variance.clamp_min(1e-30).sqrt() * assumed.rsqrt() * bent.rsqrt()
    return (offsets - offsets.mean(0)) * gain + f.mean


def _slope_of_log_odds(logits: Tensor, dim: int) -> Tensor:
    """Of the leading class against all the others. A lone logit is its own log-odds."""
    if logits.shape[dim] == 1:
        return torch.ones_like(logits)
    leader = logits.argmax(dim, keepdim=True)
    rivals = logits.scatter(dim, leader, -torch.inf).softmax(dim)
    return (-rivals).scatter(dim, leader, 1.0)


def _measured(f: Unsure, deviation: Deviation, direction: Tensor, assumed: Tensor) -> tuple[Tensor, Tensor]:
    """The variance and the skewness of each output along `direction`, shaped as the `assumed` variance is."""
    shape = assumed.shape[1:]
    size = shape.numel()
    if size <= _MOST_PASSES:
        probes = torch.eye(size).to(direction).view(size, *shape)
        found = torch.stack([deviation.along(direction * probe) for probe in probes], -1)
        variance, third = found.view(2, *assumed.shape)
        floored = variance.clamp_min(1e-18)
        return variance, third / floored * floored.rsqrt()
    # They share one gain. Under random signs, the variance of a sum is on average the sum of the variances.
    with Stream(0):
        signs = 2 * torch.randint(2, (_NUM_PROBES, *shape), device="cpu").to(direction) - 1
    probes = direction * signs[:, None]
    found = torch.stack([deviation.along(probe)[0] for probe in probes]).sum(0)
    gain = found / _assumed_along(f, probes).sum(0).clamp_min(1e-20)
    return assumed * gain.view(-1, *[1] * len(shape)), torch.zeros_like(assumed)


def _assumed_along(f: Unsure, probes: Tensor) -> Tensor:
    """The variance that the forward pass gives to the sum of each probe times f, [probes, N]."""
    variance = f.total_variance()
    if f.source is None:
        return (probes.square() * variance).flatten(2).sum(2)
    weight, spread = f.source
    own = variance - spread @ weight.square().T
    return (probes.square() * own).sum(2) + ((probes @ weight).square() * spread).sum(2)


def _offsets(f: Unsure) -> Tensor:
    """Points about 0 with the forward pass's variances. A dense layer's outputs keep their covariance."""
    variance = f.total_variance()
    size = f.mean.shape[1:].numel()
    if f.source is None:
        some = _standard(min(size, NUM_POINTS)).to(f.mean)
        standard = some[:, torch.arange(size, device=some.device) % some.shape[1]]
        std = variance.clamp_min(1e-30).sqrt().flatten(1)
        offsets = standard.T.contiguous()[..., None] * std.T.contiguous()[:, None]
        return offsets.permute(1, 2, 0).unflatten(2, f.mean.shape[1:])
    weight, spread = f.source
    shared = (weight * spread[:, None] @ weight.T).double()
    # The margin keeps a singular covariance from rounding to a negative one.
    diagonal = (1 + 1e-5) * variance.double() + 1e-30
    covariance = shared.diagonal_scatter(diagonal, 0, 1, 2)
    root = torch.linalg.cholesky_ex(covariance).L.to(f.mean)
    # With the outputs outermost in memory, every sum over them is fast.
    return (_standard(size).to(root) @ root.permute(1, 2, 0).contiguous()).permute(1, 2, 0)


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
