"""The predictive distribution of numeric targets, and the ways to combine several. All work in float64."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from statistics import NormalDist
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from pyrobcnn.likelihoods.inversion import atoms, invert, search
from pyrobcnn.locks import cached_property


class Moments(NamedTuple):
    """The mean and the variances of each target, each [N, ...]."""

    mean: Tensor
    variance: Tensor  # of a new observation
    epistemic_variance: Tensor  # of its mean, over the draws


@dataclass(frozen=True, eq=False)
class Belief:
    """A distribution over each row's targets, [N, ...]. A subclass gives its moments, density and cdf."""

    @property
    def is_discrete(self) -> bool:
        """Whether the targets are whole numbers."""
        return False

    @property
    def floor(self) -> Tensor | None:
        """The least value of each target, if it may have a mass of its own."""
        return None

    @cached_property
    def moments(self) -> Moments:
        """The mean, the variance and the epistemic variance of each target."""
        raise NotImplementedError

    @property
    def like(self) -> Tensor:
        """A tensor with the mean's shape, device and need of a gradient, which may cost less than it does."""
        return self.moments.mean

    @property
    def core(self) -> Moments:
        """The moments of the part that widening acts on. That is all of it, unless some is censored."""
        return self.moments

    def log_prob(self, y: Tensor) -> Tensor:
        """The log density of all of a row's targets together, [N]."""
        return self.log_prob_of_each(y).flatten(1).sum(1)

    def log_prob_of_each(self, y: Tensor) -> Tensor:
        """The log density of each target alone, [N, ...]."""
        raise NotImplementedError

    def cdf(self, y: Tensor) -> Tensor:
        """The probability that each target is at most `y`, [N, ...]."""
        raise NotImplementedError

    def sample(self) -> Tensor:
        """One draw of each row's targets."""
        raise NotImplementedError

    def quantile(self, level: float) -> Tensor:
        """The least value of each target at which its cdf reaches `level`, [N, ...]."""
        mean, variance, _ = self.moments
        return invert(self.cdf, level, mean, variance.sqrt(), discrete=self.is_discrete, floor=self.floor)

    def interval(self, level: float) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of the central interval."""
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def interval_in_fixed_steps(self, level: float) -> tuple[Tensor, Tensor]:
        """The central interval for an exported graph, which cannot loop until it is done."""
        mean, variance, _ = self.moments
        return search(self.cdf, level, mean, variance.sqrt(), discrete=self.is_discrete, floor=self.floor)

    def crps(self, y: Tensor) -> Tensor:
        """The continuous ranked probability score of each target, [N, ...]."""
        points, masses = atoms(self.cdf, self.quantile, discrete=self.is_discrete)
        return _crps_of(points, masses, y)

    def to(self, device: torch.device | str) -> Self:
        """The same belief on another device."""
        moved = {field.name: _moved(getattr(self, field.name), device) for field in fields(self)}
        return replace(self, **moved)


@dataclass(frozen=True, eq=False)
class Gaussian(Belief):
    """An independent Gaussian for each target."""

    mean: Tensor
    std: Tensor
    epistemic_std: Tensor

    @cached_property
    def moments(self) -> Moments:
        return Moments(self.mean, self.std.square(), self.epistemic_std.square())

    def log_prob_of_each(self, y: Tensor) -> Tensor:
        z = (y - self.mean) / self.std
        return -0.5 * z**2 - self.std.log() - 0.5 * math.log(2 * math.pi)

    def cdf(self, y: Tensor) -> Tensor:
        return torch.special.ndtr((y - self.mean) / self.std)

    def sample(self) -> Tensor:
        return self.mean + self.std * torch.randn_like(self.mean)

    def quantile(self, level: float) -> Tensor:
        return self.mean + NormalDist().inv_cdf(level) * self.std

    def crps(self, y: Tensor) -> Tensor:
        z = (y - self.mean) / self.std
        density = torch.exp(-0.5 * z**2) / math.sqrt(2 * math.pi)
        return self.std * (z * torch.erf(z / math.sqrt(2)) + 2 * density - 1 / math.sqrt(math.pi))


@dataclass(frozen=True, eq=False)
class Rescaled(Belief):
    """The distribution of shift + scale · Y, where Y is continuous and the scale positive."""

    base: Belief
    shift: Tensor
    scale: Tensor

    @cached_property
    def moments(self) -> Moments:
        return self._rescaled(self.base.moments)

    @property
    def core(self) -> Moments:
        return self._rescaled(self.base.core)

    def log_prob(self, y: Tensor) -> Tensor:
        return self.base.log_prob(self._undone(y)) - self.scale.log().expand_as(y).flatten(1).sum(1)

    def log_prob_of_each(self, y: Tensor) -> Tensor:
        return self.base.log_prob_of_each(self._undone(y)) - self.scale.log()

    def cdf(self, y: Tensor) -> Tensor:
        return self.base.cdf(self._undone(y))

    def sample(self) -> Tensor:
        return self.shift + self.scale * self.base.sample()

    def quantile(self, level: float) -> Tensor:
        return self.shift + self.scale * self.base.quantile(level)

    def crps(self, y: Tensor) -> Tensor:
        return self.scale * self.base.crps(self._undone(y))

    def _rescaled(self, moments: Moments) -> Moments:
        mean, variance, epistemic = moments
        return Moments(self.shift + self.scale * mean, self.scale**2 * variance, self.scale**2 * epistemic)

    def _undone(self, y: Tensor) -> Tensor:
        return (y - self.shift) / self.scale


@dataclass(frozen=True, eq=False)
class Several(Belief):
    """A belief that is made of others, all about targets of one kind."""

    parts: list[Belief]

    @property
    def is_discrete(self) -> bool:
        return self.parts[0].is_discrete

    @property
    def floor(self) -> Tensor | None:
        floors = [part.floor for part in self.parts if part.floor is not None]
        if len(floors) < len(self.parts):
            return None
        return torch.stack(floors).amin(0)


@dataclass(frozen=True, eq=False)
class Blend(Several):
    """A weighted mixture of beliefs about the same rows."""

    weights: Tensor

    @property
    def like(self) -> Tensor:
        return self.parts[0].like

    @cached_property
    def moments(self) -> Moments:
        mean = self._average(lambda part: part.moments.mean)
        between = self._average(lambda part: (part.moments.mean - mean).square())
        variance = self._average(lambda part: part.moments.variance)
        epistemic = self._average(lambda part: part.moments.epistemic_variance)
        return Moments(mean, between + variance, between + epistemic)

    def log_prob(self, y: Tensor) -> Tensor:
        of_each = torch.stack([part.log_prob(y) for part in self.parts], -1)
        return (of_each + self.weights.log()).logsumexp(-1)

    def cdf(self, y: Tensor) -> Tensor:
        return self._average(lambda part: part.cdf(y))

    def _average(self, function: Callable[[Belief], Tensor]) -> Tensor:
        return torch.stack([function(part) for part in self.parts], -1) @ self.weights


@dataclass(frozen=True, eq=False)
class Joined(Several):
    """Beliefs about successive chunks of rows. Working a chunk at a time bounds the memory."""

    @cached_property
    def like(self) -> Tensor:
        first = self.parts[0].like
        return first[:1].expand(sum(len(part.like) for part in self.parts), *first.shape[1:])

    @cached_property
    def moments(self) -> Moments:
        # Small results, left among each part's large temporaries, would keep that memory from being reused.
        moments = self.like.new_empty(3, *self.like.shape, dtype=torch.float64)
        first = 0
        for part in self.parts:
            stop = first + len(part.like)
            moments[:, first:stop] = torch.stack(part.moments)
            first = stop
            if part.like is not part.moments.mean:  # or finding its size would work them out again
                vars(part).pop("moments", None)
        return Moments(*moments)

    def log_prob(self, y: Tensor) -> Tensor:
        return torch.cat([part.log_prob(rows) for part, rows in self._with_rows(y)])

    def cdf(self, y: Tensor) -> Tensor:
        return torch.cat([part.cdf(rows) for part, rows in self._with_rows(y)])

    def quantile(self, level: float) -> Tensor:
        return torch.cat([part.quantile(level) for part in self.parts])

    def crps(self, y: Tensor) -> Tensor:
        return torch.cat([part.crps(rows) for part, rows in self._with_rows(y)])

    def _with_rows(self, y: Tensor) -> list[tuple[Belief, Tensor]]:
        sizes = [len(part.like) for part in self.parts]
        return list(zip(self.parts, y.split(sizes), strict=True))


@dataclass(frozen=True, eq=False)
class Pooled(Belief):
    """Each row's belief is the equal mixture of K rows of `base`, which no other row shares."""

    base: Belief
    entries: Tensor  # [K, N], those rows' positions

    @property
    def is_discrete(self) -> bool:
        return self.base.is_discrete

    @property
    def floor(self) -> Tensor | None:
        return self.base.floor

    @property
    def like(self) -> Tensor:
        return self.base.like[: self.entries.shape[1]]

    @cached_property
    def moments(self) -> Moments:
        means, variances, epistemic = (values[self.entries] for values in self.base.moments)
        between = means.var(0, correction=0)
        return Moments(means.mean(0), between + variances.mean(0), between + epistemic.mean(0))

    def log_prob(self, y: Tensor) -> Tensor:
        return self._log_mean(self.base.log_prob(y[self._owners]))

    def log_prob_of_each(self, y: Tensor) -> Tensor:
        return self._log_mean(self.base.log_prob_of_each(y[self._owners]))

    def cdf(self, y: Tensor) -> Tensor:
        return self.base.cdf(y[self._owners])[self.entries].mean(0)

    def quantile(self, level: float) -> Tensor:
        if len(self.entries) == 1:  # the rows are only in another order
            return self.base.quantile(level)[self.entries[0]]
        return super().quantile(level)

    @cached_property
    def _owners(self) -> Tensor:
        return owners(self.entries)

    def _log_mean(self, logs: Tensor) -> Tensor:
        return logs[self.entries].logsumexp(0) - math.log(len(self.entries))


@dataclass(frozen=True, eq=False)
class Empirical(Belief):
    """The same equally likely values for each of `num_rows` rows."""

    values: Tensor  # [S, ...], sorted
    num_rows: int

    @cached_property
    def moments(self) -> Moments:
        variance, mean = torch.var_mean(self.values, 0, correction=0)
        mean = mean.expand(self.num_rows, *mean.shape)
        variance = variance.expand_as(mean)
        return Moments(mean, variance, 0 * variance)

    def log_prob(self, y: Tensor) -> Tensor:
        """Values have no density, so this is that of a Gaussian like them."""
        mean, variance, _ = self.moments
        return Gaussian(mean, variance.sqrt().clamp_min(1e-300), mean).log_prob(y)

    def cdf(self, y: Tensor) -> Tensor:
        return (self.values[:, None] <= y).double().mean(0)

    def quantile(self, level: float) -> Tensor:
        return self.values[math.ceil(level * len(self.values)) - 1].expand_as(self.moments.mean)

    def crps(self, y: Tensor) -> Tensor:
        points = self.values[:, None]
        return _crps_of(points, torch.full_like(points, 1 / len(points)), y)


def owners(entries: Tensor) -> Tensor:
    """For each position in `entries`, [K, N], which of the N rows it belongs to."""
    found = entries.new_empty(int(entries.max()) + 1)
    found[entries] = torch.arange(entries.shape[1], device=entries.device)
    return found


def _crps_of(points: Tensor, masses: Tensor, y: Tensor) -> Tensor:
    """E|Y − y| − ½ E|Y − Y′|, for sorted points."""
    balance = 2 * masses.cumsum(0) - masses - 1  # the mass below a point, less that above it
    return (masses * ((points - y).abs() - balance * (points - points[0]))).sum(0)


def _moved(value: object, device: torch.device | str) -> object:
    if isinstance(value, list):
        return [_moved(item, device) for item in value]
    if isinstance(value, nn.Module):
        return copy.deepcopy(value).to(device)
    return value.to(device) if hasattr(value, "to") else value
