"""What stands for an activation's distribution."""

from typing import NamedTuple, cast

import torch
from torch import Tensor

from pyrobcnn.passes.moments.deviation import (
    Cumulants,
    Deviation,
    Link,
    Pullback,
    bernoulli,
    independent,
    row_sums,
    unchanged,
)


class Unsure(NamedTuple):
    """Values with that mean and variance, times a mask of mean 1 that drops each with `drop_prob`.

    The mask is kept apart for as long as it can be, since a masked value is far from Gaussian.
    """

    mean: Tensor
    variance: Tensor | None = None  # None where it is 0
    drop_prob: float = 0.0
    by_channel: bool = False  # whether one mask covers all of a channel's pixels
    coherent: bool = False  # whether a channel's pixels move together, and otherwise independently
    # Of a dense layer's output: its weight [D, H], and its input's variance [N, H]. They give the covariance.
    source: tuple[Tensor, Tensor] | None = None
    deviation: Deviation | None = None  # of the values before the mask. None if they are independent
    mask: Deviation | None = None  # of the mask, which all that is computed from the masked values shares

    def merged(self) -> "Unsure":
        """The same values with no mask apart, since its variance is counted in."""
        if not self.drop_prob:
            return self
        odds = self.drop_prob / (1 - self.drop_prob)
        variance = self.mean.square() * odds
        if self.variance is not None:
            variance = variance.add(self.variance, alpha=1 + odds)
        coherent = self.coherent or self.by_channel
        deviation = self._with_mask(odds)
        return Unsure(self.mean, variance, coherent=coherent, source=self.source, deviation=deviation)

    def total_variance(self) -> Tensor:
        """The variance of each value, with the mask's counted in."""
        variance = self.merged().variance
        return torch.zeros_like(self.mean) if variance is None else variance

    def masked(self, drop_prob: float, by_channel: bool) -> "Unsure":
        """The same values under a new mask. An earlier mask is merged into their variance."""
        mask = Deviation(sources=[bernoulli(drop_prob)])
        return self.merged()._replace(drop_prob=drop_prob, by_channel=by_channel, mask=mask)

    def links(self, pullback: Pullback) -> list[Link]:
        """What ties a function of the values before the mask to them. There is nothing if they are fixed."""
        if self.variance is None:
            return []
        return [(self.deviation or Deviation(sources=[independent(self.variance)]), pullback)]

    def _with_mask(self, odds: float) -> Deviation:
        """For values u and their mask z, the deviation of uz is δu + δu δz + E[u] δz."""
        mean = self.mean.clone()  # the network may yet overwrite its own
        pixels = list(range(2, mean.ndim)) if self.by_channel else []

        def by_mask(terms: Tensor) -> Tensor:
            return terms.sum(pixels) if pixels else terms

        def to_mask(adjoint: Tensor) -> Tensor:
            return by_mask(adjoint * mean)

        def cross_term(adjoint: Tensor, num_rows: int) -> Cumulants:
            """Earlier noise that raises a unit, by that unit's share of it, raises its mask's noise too."""
            shares = by_mask(adjoint * adjoint * cast(Tensor, self.variance))
            total = row_sums(shares, num_rows)
            tilt = row_sums(shares * to_mask(adjoint), num_rows)
            growth = 2 * odds * tilt / total.clamp_min(1e-20)
            return Cumulants(odds * total, 3 * odds * (odds - 1) * tilt, growth)

        of_values = Deviation(self.links(unchanged), [] if self.variance is None else [cross_term])
        mask = self.mask or Deviation(sources=[bernoulli(self.drop_prob)])
        return Deviation([(of_values, unchanged), (mask, to_mask)])
