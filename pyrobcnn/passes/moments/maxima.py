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
    """Two at a time, taking each maximum to be Gaussian again, after Clark."""
    return reduce(_of_two, zip(means, variances, strict=True))


def of_one_noise(means: Sequence[Tensor], variances: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Values that move together keep their order."""
    mean, winner = torch.stack(list(means)).max(0)
    return mean, torch.stack(list(variances)).gather(0, winner[None])[0]


def of_masked(
    means: Sequence[Tensor], variances: Sequence[Tensor] | None, drop_prob: float
) -> tuple[Tensor, Tensor]:
    """The j-th largest wins if it is kept and those above it are not. A dropped value offers 0.

    The order is that of the means. `variances` are those before the mask.
    """
    keep_prob = 1 - drop_prob
    ordered, spreads = _sorted(list(means), None if variances is None else list(variances))
    # A negative value wins only if nothing at all is dropped.
    present = (
        sum((mean > ABSENT).to(mean) for mean in ordered[1:]) if _is_padded(ordered[-1]) else len(means) - 1
    )
    lowest = ordered[0].clamp_max(0)
    first = lowest * keep_prob**present
    second = lowest.square() * keep_prob**present
    for rank, mean in enumerate(ordered):
        above = mean.relu()
        first.add_(above, alpha=drop_prob**rank)
        second.addcmul_(above, above, value=drop_prob**rank)
        if spreads is not None:
            second.addcmul_(spreads[rank], above.sign(), value=drop_prob**rank)
    return first, torch.addcmul(second / keep_prob, first, first, value=-1).clamp_min(0)


def _is_padded(least: Tensor) -> bool:
    return bool(least.min() <= ABSENT)


def _sorted(means: list[Tensor], variances: list[Tensor] | None) -> tuple[list[Tensor], list[Tensor] | None]:
    """The largest first, by swaps in pairs, which for a few values is far faster than `torch.sort`."""
    for i, j in _SORTS_FOUR if len(means) == 4 else combinations(range(len(means)), 2):
        if variances is not None:
            swaps, a, b = (means[j] - means[i]).detach().gt_(0), variances[i], variances[j]
            variances[i], variances[j] = a.lerp(b, swaps), b.lerp(a, swaps)
        means[i], means[j] = torch.maximum(means[i], means[j]), torch.minimum(means[i], means[j])
    return means, variances


def _of_two(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """max(a, b) is the one of larger mean, plus the positive part of the other's lead over it."""
    (mean_a, variance_a), (mean_b, variance_b) = a, b
    total, gap = variance_a + variance_b, (mean_a - mean_b).abs()
    leader = torch.where(mean_a >= mean_b, variance_a, variance_b)
    gain, own = relu_moments(-gap.minimum(8 * total.sqrt()), total)
    overtaken = torch.special.erfc(gap / (total.sqrt() * math.sqrt(2) + 1e-10))  # twice its probability
    return torch.maximum(mean_a, mean_b) + gain, (own + leader * (1 - overtaken)).clamp_min(0)
