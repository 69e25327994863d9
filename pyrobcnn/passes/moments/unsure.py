"""What stands for an activation's distribution."""

from typing import NamedTuple

import torch
from torch import Tensor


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

    def merged(self) -> "Unsure":
        """The same values with no mask apart, since its variance is counted in."""
        if not self.drop_prob:
            return self
        odds = self.drop_prob / (1 - self.drop_prob)
        variance = self.mean.square() * odds
        if self.variance is not None:
            variance = variance.add(self.variance, alpha=1 + odds)
        return Unsure(self.mean, variance, coherent=self.coherent or self.by_channel, source=self.source)

    def total_variance(self) -> Tensor:
        """The variance of each value, with the mask's counted in."""
        variance = self.merged().variance
        return torch.zeros_like(self.mean) if variance is None else variance

    def masked(self, drop_prob: float, by_channel: bool) -> "Unsure":
        """The same values under a new mask. An earlier mask is merged into their variance."""
        return self.merged()._replace(drop_prob=drop_prob, by_channel=by_channel)
