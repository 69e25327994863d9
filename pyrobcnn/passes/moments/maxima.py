"""The mean and variance of the largest of several independent values."""

from collections.abc import Sequence
from functools import reduce
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

from pyrobcnn.passes.moments import units

ABSENT = -1e15  # the mean of padding, which never wins
_SORTS_FOUR = ((0, 1), (2, 3), (0, 2), (1, 3), (1, 2))


class Maximum(NamedTuple):
    """Its mean and variance, and its expected slope in each of the values that has a variance."""

    mean: Tensor
    variance: Tensor
    slopes: Sequence[Tensor] = ()


def of_gaussians(means: Sequence[Tensor], variances: Sequence[Tensor]) -> Maximum:
    """The maximum of Gaussians, by Clark's method: two at a time, each taken as Gaussian."""
    mean = means[0]
    variance = variances[0]
    chances = []  # that each value passes all those before it
    for rival, spread in zip(means[1:], variances[1:], strict=True):
        mean, variance, (chance,) = _of_two(mean, variance, rival, spread)
        chances.append(chance)
    slopes = []
    unbeaten = torch.ones_like(mean)
    for chance in reversed(chances):
        slopes.append(chance * unbeaten)
        unbeaten = unbeaten - slopes[-1]
    return Maximum(mean, variance, [unbeaten, *reversed(slopes)])


def of_masked(means: Sequence[Tensor], variances: Sequence[Tensor], drop_prob: float) -> Maximum:
    """The maximum of values under independent dropout masks.

    The j-th largest wins if it is kept and those above it are not. A dropped value offers 0, so the rest
    offer their positive parts, in the order of those parts' means. `variances` are those before the mask,
    and are empty if the values have none.
    """
    keep_prob = 1 - drop_prob
    fits = list(map(_above_zero, means, variances))
    offers = [fit.mean for fit in fits] or list(means)
    ordered = _sorted(offers)
    # A negative value wins only if nothing at all is dropped.
    num_others: Tensor | int = len(means) - 1
    if any(mean[0].min() <= ABSENT for mean in means):
        num_others = sum((mean > ABSENT).to(mean) for mean in means) - 1
    lowest = (reduce(torch.maximum, means) if fits else ordered[0]).clamp_max(0)
    first = lowest * keep_prob**num_others
    second = lowest.square() * keep_prob**num_others
    for rank, offer in enumerate(ordered):
        above = offer.relu()
        first.add_(above, alpha=drop_prob**rank)
        second.addcmul_(above, above, value=drop_prob**rank)
    chances = _chances_unbeaten(offers, drop_prob) if fits else []
    for chance, fit in zip(chances, fits, strict=True):
        second.addcmul_(chance, fit.variance)
    slopes = [chance * fit.slope for chance, fit in zip(chances, fits, strict=True)]
    variance = torch.addcmul(second / keep_prob, first, first, value=-1)
    return Maximum(first, variance.clamp_min(0), slopes)


def slopes_in_masks(means: Sequence[Tensor], drop_prob: float) -> list[Tensor]:
    """The slope of that maximum in each value's mask: the value, less what would win in its place."""
    chances = _chances_unbeaten(means, drop_prob)
    parts = [chance * mean for chance, mean in zip(chances, means, strict=True)]
    slopes = [part.clone() for part in parts]
    odds = drop_prob / (1 - drop_prob)
    for i, j in combinations(range(len(means)), 2):
        passes = (means[j] - means[i]).detach().gt_(0)
        slopes[j].addcmul_(passes, parts[i], value=-1 / odds)
        slopes[i].addcmul_(1 - passes, parts[j], value=-1 / odds)
    return slopes


def _above_zero(mean: Tensor, variance: Tensor) -> units.Fit:
    """The positive part of a Gaussian, which for padding is 0."""
    return units.of_relu(mean.maximum(-8 * variance.detach().sqrt()), variance)


def _chances_unbeaten(means: Sequence[Tensor], drop_prob: float) -> list[Tensor]:
    """For each value above 0, the probability that all the larger ones are dropped. For the others, 0."""
    values = [mean.detach() for mean in means]
    chances = [value.clone().gt_(0) for value in values]
    for i, j in combinations(range(len(values)), 2):
        passes = (values[j] - values[i]).gt_(0)
        chances[i].addcmul_(chances[i], passes, value=drop_prob - 1)
        chances[j].addcmul_(chances[j], passes.sub_(1), value=1 - drop_prob)
    return chances


def _sorted(values: Sequence[Tensor]) -> list[Tensor]:
    """The largest first, by swaps in pairs, which for a few values is far faster than `torch.sort`."""
    means = list(values)
    pairs = _SORTS_FOUR if len(means) == 4 else combinations(range(len(means)), 2)
    for i, j in pairs:
        larger = torch.maximum(means[i], means[j])
        means[j] = torch.minimum(means[i], means[j])
        means[i] = larger
    return means


def _of_two(mean_a: Tensor, variance_a: Tensor, mean_b: Tensor, variance_b: Tensor) -> Maximum:
    """max(a, b) is the one of larger mean, plus the positive part of the other's lead. The slope is in b."""
    total = variance_a + variance_b
    gap = (mean_a - mean_b).abs()
    a_leads = (mean_a - mean_b).detach().ge_(0)
    gain, own, overtaken = units.of_relu(-gap.minimum(8 * total.sqrt()), total)
    overtaken = overtaken * total.sign()
    mean = torch.maximum(mean_a, mean_b) + gain
    variance = own + variance_b.lerp(variance_a, a_leads) * (1 - 2 * overtaken)
    return Maximum(mean, variance.clamp_min(0), [(1 - overtaken).lerp(overtaken, a_leads)])
