"""The prediction of numeric targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from pyrobcnn.likelihoods.belief import Belief, Blend, Empirical, Gaussian, Joined
from pyrobcnn.likelihoods.prediction import Errors, Prediction, Reliability, matching, rounded, shaped
from pyrobcnn.rows import Array, as_tensor


class _WithBelief:
    """Keeps the distribution out of `vars` and `asdict`, which programs expect to hold only tensors."""

    __slots__ = ("_belief",)

    def __getstate__(self) -> tuple[dict[str, object], Belief | None]:
        return vars(self), getattr(self, "_belief", None)

    def __setstate__(self, state: tuple[dict[str, object], Belief | None]) -> None:
        vars(self).update(state[0])
        object.__setattr__(self, "_belief", state[1])


@dataclass(frozen=True, kw_only=True)
class RegressionPrediction(_WithBelief, Prediction):
    """The predictive distribution of each row's targets. One built from its fields alone is a Gaussian."""

    mean: Tensor  # [N, D]
    std: Tensor  # [N, D], of a new observation, so with the noise
    epistemic_std: Tensor  # [N, D], of the function alone

    score_names = ("rmse", "log_likelihood", "crps", "coverage")
    reliability_axes = ("interval level", "coverage")
    error_name = "RMSE"
    proper_score = "crps"

    @classmethod
    def from_moments(cls, mean: Array, std: Array) -> Self:
        """A Gaussian from another model's means and standard deviations, each [N] or [N, D]."""
        centre = as_tensor("mean", mean).double()
        centre = centre[:, None] if centre.ndim == 1 else centre
        spread = torch.as_tensor(std).to(centre)
        if spread.ndim and (len(spread) != len(centre) or spread.numel() != centre.numel()):
            raise ValueError(f"std has shape {list(spread.shape)}. Give one number, or one for each mean.")
        if not (spread > 0).all():
            raise ValueError("std must be positive everywhere.")
        spread = spread.reshape(centre.shape) if spread.ndim else spread.expand_as(centre)
        return cls(mean=centre, std=spread, epistemic_std=torch.zeros_like(centre))

    @classmethod
    def of(cls, belief: Belief, dtype: torch.dtype, samples: Tensor | None = None) -> Self:
        mean, variance, epistemic = belief.moments
        std, epistemic_std = (_root(values).to(dtype) for values in (variance, epistemic))
        return cls(mean=mean.to(dtype), std=std, epistemic_std=epistemic_std, samples=samples)._with(belief)

    @property
    def belief(self) -> Belief:
        own = getattr(self, "_belief", None)
        return own or Gaussian(self.mean.double(), self.std.double(), self.epistemic_std.double())

    def quantile(self, level: float) -> Tensor:
        """The least value that a new observation stays at or below with that probability, [N, D]."""
        return self.belief.quantile(_checked(level)).to(self.mean.dtype)

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of the central interval for a new observation."""
        return self.quantile((1 - _checked(level)) / 2), self.quantile((1 + level) / 2)

    def cdf(self, y: Array) -> Tensor:
        """The probability that each target is at most `y`, [N, D]. `y` may also be one number."""
        values = torch.as_tensor(y, dtype=torch.float64)
        values = self.targets(values) if values.ndim else values.to(self.mean.device).expand_as(self.mean)
        return self.belief.cdf(values).to(self.mean.dtype)

    def log_prob(self, y: Array) -> Tensor:
        return self.belief.log_prob(self.targets(y).double()).to(self.mean.dtype)

    def crps(self, y: Array) -> Tensor:
        """The continuous ranked probability score of each target, [N, D]."""
        return self.belief.crps(self.targets(y).double()).to(self.mean.dtype)

    def covers(self, y: Array, level: float) -> Tensor:
        """Whether each target lies in the central interval."""
        (lower, upper), y = self.interval(level), self.targets(y)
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

    def exported(self, level: float | None) -> dict[str, Tensor]:
        ends = {} if level is None else {"lower": (1 - _checked(level)) / 2, "upper": (1 + level) / 2}
        return super().exported(None) | {
            name: self.belief.quantile_in_fixed_steps(own).to(self.mean.dtype) for name, own in ends.items()
        }

    def nonconformity(self, y: Array) -> Tensor:
        y = self.targets(y).double()
        below = y - (1 if self.belief.is_discrete else 1e-9 * self.std + 1e-15 * y.abs())
        return (
            torch.maximum(1 - 2 * self.belief.cdf(y), 2 * self.belief.cdf(below) - 1)
            .flatten(1)
            .amax(1)
            .clamp_min(0)
        )

    def conformal_interval(self, threshold: float) -> tuple[Tensor, Tensor]:
        """All the targets whose nonconformity is at most `threshold`."""
        if (level := threshold + 1e-6) < 1:  # the margin covers the error of inverting the cdf
            return self.interval(level)
        lower, floor = torch.full_like(self.mean, -torch.inf), self.belief.floor
        return lower if floor is None else lower.maximum(floor.to(lower)), -lower

    def ignoring_inputs(self, y: Array) -> Self:
        values = (
            as_tensor("y", y)
            .to(self.mean.device, torch.float64)
            .reshape(-1, *self.mean.shape[1:])
            .sort(0)
            .values
        )
        step = 1 + len(values) // 2000
        return self.of(Empirical(values[step // 2 :: step], len(self.mean)), self.mean.dtype)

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
        blend = Blend([part.belief for part in parts], weights.to(parts[0].mean.device, torch.float64))
        dtype = max((part.mean.dtype for part in parts), key=lambda dtype: dtype.itemsize)
        return cls.of(blend, dtype, cls._all_samples(parts))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return super().join(parts)._with(Joined([part.belief for part in parts]))

    def to(self, device: torch.device | str) -> Self:
        if self.mean.device == torch.device(device):
            return self
        return super().to(device)._with(self.belief.to(device))

    def changed(self, **tensors: Tensor | None) -> Self:
        return super().changed(**tensors)._with(self.belief)

    def _with(self, belief: Belief) -> Self:
        object.__setattr__(self, "_belief", belief)
        return self


def _checked(level: float) -> float:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, but is {level!r}.")
    return float(level)


def _root(variance: Tensor) -> Tensor:
    """The square root, with a gradient of 0 and not NaN where there is no spread."""
    return variance.masked_fill(variance <= 0, 1).sqrt().masked_fill(variance <= 0, 0)
