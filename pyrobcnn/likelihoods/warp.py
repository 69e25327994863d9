"""Targets that are skewed, never negative, or whole, as a function of a latent real number."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pyrobcnn.likelihoods.belief import Belief, Moments
from pyrobcnn.likelihoods.inversion import at_each, mean_and_variance
from pyrobcnn.locks import cached_property

_CELLS = 48
_REACH = 7.0  # standard deviations of the latent, beyond which its moments neglect it
_RESOLVED = 1e-9  # the least mass that a difference of two cdfs can be trusted with


class Warp(NamedTuple):
    """The latent is knee · asinh(y / knee): straight near 0, then a logarithm, and straight past `top`.

    Any latent below `floor` gives exactly that, and a `whole` target is rounded. Each tensor is [D].
    """

    knee: Tensor
    top: Tensor
    floor: Tensor
    whole: bool

    def latent(self, y: Tensor) -> Tensor:
        """The latent of each target in `y`, [..., D]."""
        inside = y.clamp(-self.top, self.top)
        return self.knee * (inside / self.knee).asinh() + (y - inside) * self.slope(y)

    def slope(self, y: Tensor) -> Tensor:
        """The derivative of `latent` at `y`."""
        return (1 + (y.clamp(-self.top, self.top) / self.knee).square()).rsqrt()

    def targets(self, latent: Tensor) -> Tensor:
        """The targets that some latents give: the inverse of `latent`, then the rounding and the floor."""
        end = self.latent(self.top)
        inside = latent.clamp(-end, end)
        y = self.knee * (inside / self.knee).sinh() + (latent - inside) / self.slope(self.top)
        if self.whole:
            y = (y - 0.5).ceil() + 0.0  # adding 0 turns −0 into 0
        return y.maximum(self.floor)

    def cell(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """The lowest and highest latents that give `y`."""
        half = 0.5 * self.whole
        lower = self.latent(y - half)
        upper = self.latent(y + half)
        return lower.masked_fill(y <= self.floor, -math.inf), upper

    def to(self, device: torch.device | str) -> "Warp":
        """The same warp on another device."""
        return Warp(self.knee.to(device), self.top.to(device), self.floor.to(device), self.whole)


@dataclass(frozen=True, eq=False)
class Warped(Belief):
    """The targets' distribution, from a belief about their latents. A row's targets count as independent."""

    base: Belief
    warp: Warp

    @property
    def is_discrete(self) -> bool:
        return self.warp.whole

    @property
    def floor(self) -> Tensor:
        return self.warp.floor

    @property
    def like(self) -> Tensor:
        return self.base.like

    @cached_property
    def moments(self) -> Moments:
        mean, variance, epistemic = self.base.moments
        steps = torch.linspace(-1, 1, _CELLS + 1).to(mean).reshape(-1, *[1] * mean.ndim)
        edges = mean + variance.sqrt() * (steps * math.asinh(_REACH)).sinh()
        if self.warp.whole:  # so that no cell splits a whole number
            values = self.warp.targets(edges)
            _, edges = self.warp.cell(values)
            middles = ((values[:-1] + 1 + values[1:]) / 2).minimum(values[1:])
            points = torch.cat([values[:1], middles])
            masses = _masses(at_each(self.base.cdf, edges[:-1]))
        else:
            masses = _masses(at_each(self.base.cdf, edges[1:-1]))
            latents = (edges[:-1] + edges[1:]) / 2
            centre, spread = mean_and_variance(latents, masses)
            points = self.warp.targets(mean + (latents - centre) * (variance / spread).sqrt())
        own_mean, own_variance = mean_and_variance(points, masses)
        return Moments(own_mean, own_variance, own_variance * epistemic / variance)

    def log_prob(self, y: Tensor) -> Tensor:
        """A probability for a whole number or for the floor, and otherwise a density."""
        terms = self.base.log_prob_of_each(self.warp.latent(y)) + self.warp.slope(y).log()
        lower, upper = self.warp.cell(y)
        if (lower < upper).any():
            masses = self.base.cdf(upper) - self.base.cdf(lower)
            terms = torch.where(masses > _RESOLVED, masses.clamp_min(_RESOLVED).log(), terms)
        impossible = (y < self.warp.floor) | ((y != y.round()) & self.warp.whole)
        return terms.masked_fill(impossible, -math.inf).flatten(1).sum(1)

    def cdf(self, y: Tensor) -> Tensor:
        upper = self.warp.latent(y.floor() + 0.5 if self.warp.whole else y)
        return self.base.cdf(upper).masked_fill(y < self.warp.floor, 0)

    def sample(self) -> Tensor:
        return self.warp.targets(self.base.sample())

    def quantile(self, level: float) -> Tensor:
        return self.warp.targets(self.base.quantile(level))


def _masses(levels: Tensor) -> Tensor:
    """The masses below, between and above the points at which a cdf has those levels."""
    return torch.cat([levels[:1], levels.diff(dim=0), 1 - levels[-1:]])
