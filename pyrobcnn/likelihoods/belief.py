"""The predictive distribution of numeric targets, and the ways to combine several. All work in float64."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from pyrobcnn.likelihoods.inversion import atoms, invert


class Moments(NamedTuple):
    mean: Tensor
    variance: Tensor  # of a new observation
    epistemic_variance: Tensor  # of its mean, over the draws


@dataclass(frozen=True, eq=False)
class Belief:
    """A distribution over each row's targets, [N, ...]. A subclass gives its moments, density and cdf."""

    @property
    def is_discrete(self) -> bool:
        return False

    @cached_property
    def moments(self) -> Moments:
        raise NotImplementedError

    def log_prob(self, y: Tensor) -> Tensor:
        """Of all of a row's targets together, [N]."""
        raise NotImplementedError

    def cdf(self, y: Tensor) -> Tensor:
        """Of each target alone."""
        raise NotImplementedError

    def quantile(self, level: float) -> Tensor:
        mean, variance, _ = self.moments
        return invert(self.cdf, level, mean, variance.sqrt(), discrete=self.is_discrete)

    def crps(self, y: Tensor) -> Tensor:
        """E|Y − y| − ½ E|Y − Y′|, of each target."""
        points, masses = atoms(self.cdf, self.quantile, discrete=self.is_discrete)
        balance = 2 * masses.cumsum(0) - masses - 1  # the mass below a point, less that above it
        return (masses * ((points - y).abs() - balance * (points - points[0]))).sum(0)

    def to(self, device: torch.device | str) -> Self:
        return replace(
            self, **{field.name: _moved(getattr(self, field.name), device) for field in fields(self)}
        )


@dataclass(frozen=True, eq=False)
class Gaussian(Belief):
    mean: Tensor
    std: Tensor
    epistemic_std: Tensor

    @cached_property
    def moments(self) -> Moments:
        return Moments(self.mean, self.std.square(), self.epistemic_std.square())

    def log_prob(self, y: Tensor) -> Tensor:
        z = (y - self.mean) / self.std
        return (-0.5 * z**2 - self.std.log() - 0.5 * math.log(2 * math.pi)).flatten(1).sum(1)

    def cdf(self, y: Tensor) -> Tensor:
        return torch.special.ndtr((y - self.mean) / self.std)

    def quantile(self, level: float) -> Tensor:
        return self.mean + NormalDist().inv_cdf(level) * self.std

    def crps(self, y: Tensor) -> Tensor:
        z = (y - self.mean) / self.std
        density = torch.exp(-0.5 * z**2) / math.sqrt(2 * math.pi)
        return self.std * (z * torch.erf(z / math.sqrt(2)) + 2 * density - 1 / math.sqrt(math.pi))


@dataclass(frozen=True, eq=False)
class Rescaled(Belief):
    """Of shift + scale · Y, where Y is continuous and the scale positive."""

    base: Belief
    shift: Tensor
    scale: Tensor

    @cached_property
    def moments(self) -> Moments:
        mean, variance, epistemic = self.base.moments
        return Moments(self.shift + self.scale * mean, self.scale**2 * variance, self.scale**2 * epistemic)

    def log_prob(self, y: Tensor) -> Tensor:
        return self.base.log_prob(self._undone(y)) - self.scale.log().expand_as(y).flatten(1).sum(1)

    def cdf(self, y: Tensor) -> Tensor:
        return self.base.cdf(self._undone(y))

    def quantile(self, level: float) -> Tensor:
        return self.shift + self.scale * self.base.quantile(level)

    def crps(self, y: Tensor) -> Tensor:
        return self.scale * self.base.crps(self._undone(y))

    def _undone(self, y: Tensor) -> Tensor:
        return (y - self.shift) / self.scale


@dataclass(frozen=True, eq=False)
class Blend(Belief):
    """A weighted mixture of beliefs about the same rows."""

    parts: Sequence[Belief]
    weights: Tensor

    @property
    def is_discrete(self) -> bool:
        return self.parts[0].is_discrete

    @cached_property
    def moments(self) -> Moments:
        mean = self._average(lambda part: part.moments.mean)
        between = self._average(lambda part: (part.moments.mean - mean).square())
        variance = self._average(lambda part: part.moments.variance)
        return Moments(
            mean, between + variance, between + self._average(lambda p: p.moments.epistemic_variance)
        )

    def log_prob(self, y: Tensor) -> Tensor:
        return (torch.stack([part.log_prob(y) for part in self.parts], -1) + self.weights.log()).logsumexp(-1)

    def cdf(self, y: Tensor) -> Tensor:
        return self._average(lambda part: part.cdf(y))

    def _average(self, function: Callable[[Belief], Tensor]) -> Tensor:
        return torch.stack([function(part) for part in self.parts], -1) @ self.weights


@dataclass(frozen=True, eq=False)
class Joined(Belief):
    """Beliefs about successive chunks of rows. Working a chunk at a time bounds the memory."""

    parts: Sequence[Belief]

    @property
    def is_discrete(self) -> bool:
        return self.parts[0].is_discrete

    @cached_property
    def moments(self) -> Moments:
        return Moments(*map(torch.cat, zip(*(part.moments for part in self.parts), strict=True)))

    def log_prob(self, y: Tensor) -> Tensor:
        return torch.cat([part.log_prob(rows) for part, rows in self._with_rows(y)])

    def cdf(self, y: Tensor) -> Tensor:
        return torch.cat([part.cdf(rows) for part, rows in self._with_rows(y)])

    def quantile(self, level: float) -> Tensor:
        return torch.cat([part.quantile(level) for part in self.parts])

    def crps(self, y: Tensor) -> Tensor:
        return torch.cat([part.crps(rows) for part, rows in self._with_rows(y)])

    def _with_rows(self, y: Tensor) -> list[tuple[Belief, Tensor]]:
        return list(zip(self.parts, y.split([len(part.moments.mean) for part in self.parts]), strict=True))


def _moved(value: object, device: torch.device | str) -> object:
    if isinstance(value, Sequence):
        return [_moved(item, device) for item in value]
    if isinstance(value, nn.Module):
        return copy.deepcopy(value).to(device)
    return value.to(device) if isinstance(value, Tensor | Belief) else value
