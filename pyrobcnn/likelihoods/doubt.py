"""The part of a prediction's spread that is common to the rows of a new level, or of a later time."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pyrobcnn.likelihoods.belief import Belief, Moments, Rescaled
from pyrobcnn.locks import cached_property


class Doubt(NamedTuple):
    """What C causes, such as a customer whom training never saw, do to the predictions of N rows.

    Attributes:
        factor: On each row's spread, [N].
        shares: Of its variance after that, which each cause accounts for, [N, C].
        owners: [N, C]. Rows that have the same number for a cause share its effect.
        class_shares: For a classifier, how common each class is.
        effects: Draws of the causes' summed effects, in units of the row's spread, [N, T], once `drawn`.
    """

    factor: Tensor
    shares: Tensor
    owners: Tensor
    class_shares: Tensor | None
    effects: Tensor | None = None

    def at(self, rows: slice | Tensor) -> "Doubt":
        """That of some of the rows."""
        effects = None if self.effects is None else self.effects[rows]
        return Doubt(self.factor[rows], self.shares[rows], self.owners[rows], self.class_shares, effects)

    def to(self, device: torch.device | str) -> "Doubt":
        """The same doubt on another device."""
        return Doubt._make(None if part is None else part.to(device) for part in self)

    def drawn(self, num_samples: int) -> "Doubt":
        """With T joint draws of the effects."""
        effects = self.factor.new_zeros(len(self.factor), num_samples)
        for shares, owners in zip(self.shares.T, self.owners.T, strict=True):
            distinct, positions = owners.unique(return_inverse=True)
            effects += shares[:, None].sqrt() * torch.randn(len(distinct), num_samples).to(effects)[positions]
        return self._replace(effects=effects)

    def widened(self, belief: Belief, centre: Tensor) -> Belief:
        """The belief about real targets, [N, D], stretched about `centre`, with the shares as epistemic."""
        factor = self.factor[:, None]
        return Doubted(belief, (1 - factor) * centre, factor, self.shares.sum(1, keepdim=True))

    def log_spread(self, moments: Moments) -> Tensor:
        """The spread, [N, D], of the log of a factor on the mean of counts that widens them as much."""
        added = (self.factor[:, None] ** 2 - 1) * moments.variance
        return (added / moments.mean.square().clamp_min(1e-300)).log1p().sqrt()


@dataclass(frozen=True, eq=False)
class Doubted(Rescaled):
    """A rescaled belief, in which a `share` of the variance is doubt about the mean and not noise."""

    share: Tensor

    @cached_property
    def moments(self) -> Moments:
        mean, variance, epistemic = self._rescaled(self.base.moments)
        return Moments(mean, variance, torch.lerp(epistemic, variance, self.share))


def tempered(logits: Tensor, class_shares: Tensor, factor: Tensor) -> Tensor:
    """Logits, [..., classes], whose evidence counts `factor` times less.

    They move towards the classes' shares. A plain temperature would make a rare class as likely as any.
    """
    return torch.lerp(class_shares.to(logits).log(), logits, 1 / factor.to(logits))
