"""A mixture of Gaussians whose components each reach the targets through a warp of their own."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyrobcnn.likelihoods.belief import Belief, Gaussian, Moments
from pyrobcnn.likelihoods.inversion import invert
from pyrobcnn.likelihoods.warp import Warp, Warped
from pyrobcnn.locks import cached_property

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(9)
_CLEAR = 3.0  # standard deviations above its floor, and whole numbers in one, for a target to be smooth
_RESOLVED = 1e-9  # the least mass that a difference of two cdfs can be trusted with


class Link(NamedTuple):
    """y = warp⁻¹(centre + unit · latent), where each of P components takes one of W warps at each row."""

    warps: Warp  # whose knee is [W, N, 1]
    centre: Tensor  # [W, N, 1]
    unit: Tensor  # [W, N, 1]
    choice: Tensor  # [P, N, 1], in bytes

    def chosen(self, values: Tensor) -> Tensor:
        """From a value for each warp, [W, N, 1], to one for each component."""
        return values.gather(0, self.choice.long())

    def standardised(self, warped: Tensor) -> Tensor:
        """Each component's latent, [P, N, 1], from what each warp gives."""
        return self.chosen((warped - self.centre) / self.unit)

    def targets(self, latent: Tensor) -> Tensor:
        """The targets that the components' latents give, [P, N, 1]."""
        warp = self.warps._replace(knee=self.chosen(self.warps.knee))
        return warp.targets(self.chosen(self.centre) + self.chosen(self.unit) * latent)

    def moments(self, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance of the targets, [P, N, 1], if the components' latents are Gaussian."""
        unit = self.chosen(self.unit)
        mean = self.chosen(self.centre) + unit * mean
        std = unit * std
        warp = Warp(self.chosen(self.warps.knee), self.warps.top, self.warps.floor, whole=False)
        middle = warp.targets(mean)
        first = torch.zeros_like(middle)
        second = torch.zeros_like(middle)
        for node, weight in zip(_NODES.tolist(), (_WEIGHTS / _WEIGHTS.sum()).tolist(), strict=True):
            offset = warp.targets(mean + node * std) - middle
            first += weight * offset
            second += weight * offset**2
        own_mean = middle + first
        variance = (second - first**2).clamp_min(0)

        # Quadrature cannot see a floor or rounding, so where they matter the cells are summed.
        is_rough = warp.targets(mean - _CLEAR * std) <= warp.floor
        if self.warps.whole:
            is_rough |= variance < _CLEAR**2
        if is_rough.any():
            knee, top, floor, mean, std = (part.expand_as(mean)[is_rough] for part in (*warp[:3], mean, std))
            exact = Warped(Gaussian(mean, std, std), Warp(knee, top, floor, self.warps.whole)).moments
            own_mean[is_rough] = exact.mean
            variance[is_rough] = exact.variance
        return own_mean, variance

    def to(self, device: torch.device | str) -> "Link":
        """The same link on another device."""
        return Link(
            self.warps.to(device), self.centre.to(device), self.unit.to(device), self.choice.to(device)
        )


@dataclass(frozen=True, eq=False)
class WarpedMixture(Belief):
    """Each row's target comes through the link from one of P equally likely Gaussians, [P, N, 1]."""

    latent: Gaussian
    link: Link

    @property
    def is_discrete(self) -> bool:
        return self.link.warps.whole

    @property
    def floor(self) -> Tensor:
        return self.link.warps.floor.amin(0)

    def stretched(self, factor: float) -> "WarpedMixture":
        """With its latents `factor` times as far from their mean."""
        mean = torch.lerp(self.latent.mean.mean(0), self.latent.mean, factor)
        return replace(
            self, latent=Gaussian(mean, factor * self.latent.std, factor * self.latent.epistemic_std)
        )

    @cached_property
    def moments(self) -> Moments:
        means, variances = self.link.moments(self.latent.mean, self.latent.std)
        epistemic = variances * (self.latent.epistemic_std / self.latent.std).square()
        between = means.var(0, correction=0)
        return Moments(means.mean(0), between + variances.mean(0), between + epistemic.mean(0))

    def log_prob_of_each(self, y: Tensor) -> Tensor:
        """A probability for a whole number or for the floor, and otherwise a density."""
        warps = self.link.warps
        log_slope = self.link.chosen((warps.slope(y) / self.link.unit).log())
        terms = self.latent.log_prob_of_each(self.link.standardised(warps.latent(y))) + log_slope
        lower, upper = (self.latent.cdf(self.link.standardised(end)) for end in warps.cell(y))
        masses = upper - lower
        terms = torch.where(masses > _RESOLVED, masses.clamp_min(_RESOLVED).log(), terms)
        impossible = (y < warps.floor) | ((y != y.round()) & warps.whole)
        return (terms.logsumexp(0) - math.log(len(terms))).masked_fill(impossible, -math.inf)

    def cdf(self, y: Tensor) -> Tensor:
        warps = self.link.warps
        upper = warps.latent(y.floor() + 0.5 if warps.whole else y)
        return self.latent.cdf(self.link.standardised(upper)).mean(0).masked_fill(y < warps.floor, 0)

    def quantile(self, level: float) -> Tensor:
        mean, std = self._guess
        return invert(self.cdf, level, mean, std, discrete=self.is_discrete, floor=self.link.warps.floor)

    def sample(self) -> Tensor:
        choice = self.link.choice
        component = torch.randint(len(choice), (1, *choice.shape[1:]), device=choice.device)
        return self.link.targets(self.latent.sample()).gather(0, component)[0]

    @cached_property
    def _guess(self) -> tuple[Tensor, Tensor]:
        """A centre and a spread that no one wide component can inflate, from which to seek a quantile."""
        middles = self.link.targets(self.latent.mean)
        spreads = self.link.targets(self.latent.mean + self.latent.std) - middles
        return middles.mean(0), spreads.mean(0).maximum(0.01 * self.moments.variance.sqrt())
