"""The mean and variance of the largest of several independent values."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import combinations

import torch
from torch import Tensor

from pyrobcnn.passes.activations import relu_moments

ABSENT = -1e15  # the mean of padding, which never wins
_SORTS_FOUR = ((0, 1), (2, 3), (0, 2), (1, 3), (1, 2))


def of_gaussians(means: Sequence[Tensor], variances: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The moments of the maximum of Gaussians, by Clark's method: two at a time, each taken as Gaussian."""
    return reduce(_of_two, zip(means, variances, strict=True))


def of_one_noise(means: Sequence[Tensor], variances: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The moments of the maximum of values that move together, and so keep their order."""
    mean, winner = torch.stack(list(means)).max(0)
    return mean, torch.stack(list(variances)).gather(0, winner[None])[0]


def of_masked(
    means: Sequence[Tensor], variances: Sequence[Tensor] | None, drop_prob: float
) -> tuple[Tensor, Tensor]:
    """The moments of the maximum of values under independent dropout masks.

    The j-th largest wins if it is kept and those above it are not. A dropped value offers 0. The order is
    that of the means. `variances` are those before the mask.
    """
    keep_prob = 1 - drop_prob
    ordered, spreads = _sorted(list(means), None if variances is None else list(variances))
    # A negative value wins only if nothing at all is dropped.
    num_others: Tensor | int = len(means) - 1
    if ordered[-1].min() <= ABSENT:
        num_others = sum((mean > ABSENT).to(mean) for mean in ordered[1:])
    lowest = ordered[0].clamp_max(0)
    first = lowest * keep_prob**num_others
    second = lowest.square() * keep_prob**num_others
    for rank, mean in enumerate(ordered):
        above = mean.relu()
        first.add_(above, alpha=drop_prob**rank)
        second.addcmul_(above, above, value=drop_prob**rank)
        if spreads is not None:
            second.addcmul_(spreads[rank], above.sign(), value=drop_prob**rank)
    variance = torch.addcmul(second / keep_prob, first, first, value=-1)
    return first, variance.clamp_min(0)


def _sorted(means: list[Tensor], variances: list[Tensor] | None) -> tuple[list[Tensor], list[Tensor] | None]:
    """The largest first, by swaps in pairs, which for a few values is far faster than `torch.sort`."""
    pairs = _SORTS_FOUR if len(means) == 4 else combinations(range(len(means)), 2)
    for i, j in pairs:
        if variances is not None:
            swaps = (means[j] - means[i]).detach().gt_(0)
            of_larger = variances[i].lerp(variances[j], swaps)
            variances[j] = variances[j].lerp(variances[i], swaps)
            variances[i] = of_larger
        larger = torch.maximum(means[i], means[j])
        means[j] = torch.minimum(means[i], means[j])
        means[i] = larger
    return means, variances


def _of_two(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """max(a, b) is the one of larger mean, plus the positive part of the other's lead over it."""
    mean_a, variance_a = a
    mean_b, variance_b = b
    total = variance_a + variance_b
    gap = (mean_a - mean_b).abs()
    leader = torch.where(mean_a >= mean_b, variance_a, variance_b)
    gain, own = relu_moments(-gap.minimum(8 * total.sqrt()), total)
    overtaken = torch.special.erfc(gap / (total.sqrt() * math.sqrt(2) + 1e-10))  # twice its probability
    mean = torch.maximum(mean_a, mean_b) + gain
    variance = own + leader * (1 - overtaken)
    return mean, variance.clamp_min(0)
