"""The prediction of numeric targets."""

from collections.abc import Callable, Sequence
from dataclasses import InitVar, dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from pyrobcnn.likelihoods.belief import Belief, Empirical, Gaussian, Joined, Pooled
from pyrobcnn.likelihoods.flattening import FlattenedBlend
from pyrobcnn.likelihoods.prediction import (
    Errors,
    Prediction,
    Reliability,
    check_alike,
    matching,
    rounded,
    shaped,
)
from pyrobcnn.locks import cached_property
from pyrobcnn.rows import Array, as_tensor

Ends = tuple[Tensor, Tensor]
_WIDEST = 0.999  # the central interval past which a cdf is not trusted to rank the targets


@dataclass(frozen=True, kw_only=True, repr=False)
class RegressionPrediction(Prediction):
    """The predictive distribution of each row's D numeric targets.

    Attributes:
        dtype: Of its results.
        belief: The distribution itself, in float64.
    """

    dtype: torch.dtype
    belief: Belief = field(init=False, repr=False)
    # `dataclasses.replace` demands this, so that it cannot seem to change the distribution.
    distribution: InitVar[Belief]

    score_names = ("rmse", "log_likelihood", "crps", "coverage")
    reliability_axes = ("interval level", "coverage")
    error_name = "RMSE"
    proper_score = "crps"

    def __post_init__(self, distribution: Belief) -> None:
        object.__setattr__(self, "belief", distribution)
        if distribution.like.requires_grad:  # they are kept, and might first be read with gradients off
            self.tensors()

    @cached_property
    def mean(self) -> Tensor:
        """The expected targets, [N, D]."""
        return self.belief.moments.mean.to(self.dtype)

    @cached_property
    def std(self) -> Tensor:
        """The standard deviation of a new observation, so with the noise, [N, D]."""
        return _root(self.belief.moments.variance).to(self.dtype)

    @cached_property
    def epistemic_std(self) -> Tensor:
        """That of the function alone, which more data would shrink, [N, D]."""
        return _root(self.belief.moments.epistemic_variance).to(self.dtype)

    def __repr__(self) -> str:
        return (
            f"RegressionPrediction({', '.join(f'{name}={value}' for name, value in self.tensors().items())})"
        )

    def tensors(self) -> dict[str, Tensor]:
        return self.stored() | {"mean": self.mean, "std": self.std, "epistemic_std": self.epistemic_std}

    @classmethod
    def from_moments(cls, mean: Array, std: Array) -> Self:
        """Wrap another model's output, so that the scores and plots take it.

        Args:
            mean: The predicted targets, [N] or [N, D].
            std: Their standard deviations: one number, or one for each mean.

        Returns:
            A Gaussian prediction in float64, whose `epistemic_std` is 0.
        """
        centre = as_tensor("mean", mean).double()
        centre = centre[:, None] if centre.ndim == 1 else centre
        spread = torch.as_tensor(std).to(centre)
        if spread.ndim and (len(spread) != len(centre) or spread.numel() != centre.numel()):
            raise ValueError(f"std has shape {list(spread.shape)}. Give one number, or one for each mean.")
        if not (spread > 0).all():
            raise ValueError("std must be positive everywhere.")
        spread = spread.reshape(centre.shape) if spread.ndim else spread.expand_as(centre)
        return cls.of(Gaussian(centre, spread, torch.zeros_like(centre)), torch.float64)

    @classmethod
    def of(cls, belief: Belief, dtype: torch.dtype, samples: Tensor | None = None) -> Self:
        """The prediction that a belief gives, with its moments in that precision."""
        return cls(dtype=dtype, distribution=belief, samples=samples)

    def quantile(self, level: float) -> Tensor:
        """The least value that a new observation stays at or below with a given probability.

        Args:
            level: That probability, between 0 and 1.

        Returns:
            The quantile of each target, [N, D].
        """
        return self.belief.quantile(_checked(level)).to(self.dtype)

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The central interval for a new observation.

        Args:
            level: The probability that it holds. A count's ends are whole numbers, so it may hold more.

        Returns:
            The lower and the upper ends, each [N, D].
        """
        return self.quantile((1 - _checked(level)) / 2), self.quantile((1 + level) / 2)

    def cdf(self, y: Array) -> Tensor:
        """The probability that each target is at most `y`.

        Args:
            y: A value for each target, [N, D], or one number for all.

        Returns:
            The probabilities, [N, D].
        """
        values = torch.as_tensor(y, dtype=torch.float64)
        values = self.targets(values) if values.ndim else values.to(self.mean.device).expand_as(self.mean)
        return self.belief.cdf(values).to(self.dtype)

    def log_prob(self, y: Array) -> Tensor:
        return self.belief.log_prob(self.targets(y).double()).to(self.dtype)

    def crps(self, y: Array) -> Tensor:
        """The continuous ranked probability score, which is in the units of y. Lower is better.

        Args:
            y: The true targets, [N, D].

        Returns:
            The score of each, [N, D].
        """
        return self.belief.crps(self.targets(y).double()).to(self.dtype)

    def covers(self, y: Array, level: float) -> Tensor:
        """Whether each target lies in the central interval at `level`, [N, D]."""
        lower, upper = self.interval(level)
        y = self.targets(y)
        return (lower <= y) & (y <= upper)

    def targets(self, y: Array) -> Tensor:
        return shaped(matching(y, self.mean), self.mean.shape[1:])

    def columns(
        self, level: float, classes: Sequence[str], threshold: float | None = None
    ) -> dict[str, Sequence[str | float]]:
        names = ("mean", "std", "epistemic_std", "lower", "upper")
        ends = self.interval(level) if threshold is None else self.conformal_interval(threshold)
        values = (self.mean, self.std, self.epistemic_std, *ends)
        suffixes = [""] if self.mean.shape[1] == 1 else [f"_{target}" for target in range(self.mean.shape[1])]
        return {
            name + suffix: rounded(column[:, target], 12)
            for target, suffix in enumerate(suffixes)
            for name, column in zip(names, values, strict=True)
        }

    def exported(self, level: float | None, threshold: float | None = None) -> dict[str, Tensor]:
        outputs = super().exported(level)
        if threshold is not None:
            ends = self._conformal_ends(threshold, self.belief.interval_in_fixed_steps)
        elif level is not None:
            ends = self.belief.interval_in_fixed_steps(_checked(level))
        else:
            return outputs
        return outputs | {"lower": ends[0].to(self.dtype), "upper": ends[1].to(self.dtype)}

    def nonconformity(self, y: Array) -> Tensor:
        """For each row, the level of the least central interval that holds its targets, [N].

        Far out, a cdf rounds to 0 or 1. So a target outside the 99.9% interval scores 1, plus its distance
        from that interval in units of the interval's width.
        """
        y = self.targets(y).double()
        just_below = y - (1 if self.belief.is_discrete else 1e-9 * self.std + 1e-15 * y.abs())
        level = torch.maximum(1 - 2 * self.belief.cdf(y), 2 * self.belief.cdf(just_below) - 1)
        lower, upper = self.belief.interval(_WIDEST)
        excess = torch.maximum(lower - y, y - upper) / self._width(lower, upper)
        return torch.where(excess > 0, 1 + excess, level.clamp(0, _WIDEST)).flatten(1).amax(1)

    def conformal_interval(self, threshold: float) -> tuple[Tensor, Tensor]:
        """The ends, each [N, D], of the range of targets whose nonconformity is at most `threshold`."""
        lower, upper = self._conformal_ends(threshold, self.belief.interval)
        return lower.to(self.dtype), upper.to(self.dtype)

    def _conformal_ends(self, threshold: float, interval: Callable[[float], Ends]) -> Ends:
        level = threshold + 1e-6  # the margin covers the error of inverting the cdf
        if level < 1:
            return interval(level)
        lower, upper = interval(_WIDEST)
        reach = (level - 1) * self._width(lower, upper)
        floor = self.belief.floor
        if self.belief.is_discrete:
            reach = reach.floor()
            floor = lower.new_zeros(()) if floor is None else floor
        lower = lower - reach
        if floor is not None:
            lower = lower.maximum(floor)
        return lower, upper + reach

    def _width(self, lower: Tensor, upper: Tensor) -> Tensor:
        """Never 0, even where nearly all the mass is on one value."""
        least = 1.0 if self.belief.is_discrete else self.std.double().clamp_min(1e-30)
        return torch.where(upper > lower, upper - lower, least)

    def ignoring_inputs(self, y: Array) -> Self:
        values = as_tensor("y", y).to(self.mean.device, torch.float64)
        values = values.reshape(-1, *self.mean.shape[1:]).sort(0).values
        step = 1 + len(values) // 2000
        return self.of(Empirical(values[step // 2 :: step], len(self.mean)), self.dtype)

    def reliability(self, y: Array, bins: int) -> Reliability:
        levels = (torch.arange(bins, dtype=torch.float64) + 0.5) / bins
        covered = levels.new_tensor([self.covers(y, level).double().mean() for level in levels.tolist()])
        return Reliability(levels, covered, torch.full_like(levels, 1 / bins))

    def errors(self, y: Array) -> Errors:
        loss = (self.mean - self.targets(y)).double().square().flatten(1).mean(1)
        return Errors(loss, self.std.square().flatten(1).sum(1), torch.ones_like(loss, dtype=torch.bool))

    @staticmethod
    def error_from(mean_loss: Tensor) -> Tensor:
        return mean_loss.sqrt()

    @classmethod
    def mix(cls, parts: Sequence[Self], weights: Tensor) -> Self:
        blend = FlattenedBlend(
            [part.belief for part in parts], weights.to(parts[0].belief.like.device, torch.float64)
        )
        dtype = max((part.dtype for part in parts), key=lambda dtype: dtype.itemsize)
        return cls.of(blend, dtype, cls._all_samples(parts))

    def pooled(self, entries: Tensor) -> Self:
        return self.of(Pooled(self.belief, entries), self.dtype).changed(**self._pooled_extras(entries))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        check_alike([part.belief.like.shape[1:] for part in parts])
        return replace(super().join(parts), distribution=Joined([part.belief for part in parts]))

    def to(self, device: torch.device | str) -> Self:
        if self.belief.like.device == torch.device(device):
            return self
        return replace(super().to(device), distribution=self.belief.to(device))

    def changed(self, **tensors: Tensor | None) -> Self:
        return replace(self, distribution=self.belief, **tensors)  # type: ignore[arg-type]


def _checked(level: float) -> float:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, but is {level!r}.")
    return float(level)


def _root(variance: Tensor) -> Tensor:
    """The square root, with a gradient of 0 and not NaN where there is no spread."""
    return variance.masked_fill(variance <= 0, 1).sqrt().masked_fill(variance <= 0, 0)
