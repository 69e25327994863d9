"""What `Posterior.predict` returns. N is rows, D classes or targets, and T draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from statistics import NormalDist
from typing import Any, Self

import torch
from torch import Tensor

from pyrobcnn.inference.inputs import as_tensor
from pyrobcnn.models.likelihoods import CategoricalLikelihood, GaussianLikelihood


@dataclass(frozen=True, kw_only=True)
class _Rows:
    samples: Tensor | None = None  # the draws of f, [T, N, D], if they were asked for

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """The predictions of several blocks of rows, as one."""
        joined: dict[str, Any] = {}
        for name in (field.name for field in fields(cls)):
            values = [getattr(part, name) for part in parts]
            joined[name] = None if values[0] is None else torch.cat(values, dim=int(name == "samples"))
        return cls(**joined)

    def to(self, device: torch.device | str) -> Self:
        return type(self)(**{k: None if v is None else v.to(device) for k, v in vars(self).items()})


@dataclass(frozen=True, kw_only=True)
class ClassPrediction(_Rows):
    """Class probabilities for each row, and how unsure they are."""

    probs: Tensor  # [N, D], the mean of the draws' probabilities
    entropy: Tensor  # [N], in nats: all of the uncertainty
    mutual_information: Tensor  # [N], the part of it on which the draws disagree
    num_samples: Tensor  # [N], the draws that each row got

    @property
    def labels(self) -> Tensor:
        return self.probs.argmax(-1)

    @property
    def confidence(self) -> Tensor:
        return self.probs.amax(-1)

    def targets(self, y: Any) -> Tensor:
        """`y` as checked labels, [N]."""
        y = _matching(y, self.probs)
        CategoricalLikelihood().check(y, self.probs.shape[1])
        return y.reshape(-1).long()

    def log_prob(self, y: Any) -> Tensor:
        """The log predictive probability of each row's label, [N]."""
        probs = self.probs.gather(1, self.targets(y)[:, None])[:, 0]
        return probs.clamp_min(torch.finfo(probs.dtype).tiny).log()


@dataclass(frozen=True, kw_only=True)
class RegressionPrediction(_Rows):
    """A Gaussian with the mean and variance of the predictive distribution."""

    mean: Tensor  # [N, D]
    std: Tensor  # [N, D], of a new observation, so with the noise
    epistemic_std: Tensor  # [N, D], of the function alone

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The lower and upper ends of the central interval for a new observation."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1, such as 0.95, but is {level!r}.")
        half = NormalDist().inv_cdf((1 + level) / 2) * self.std
        return self.mean - half, self.mean + half

    def targets(self, y: Any) -> Tensor:
        """`y` as checked targets, [N, D]."""
        return GaussianLikelihood().targets(_matching(y, self.mean), self.mean.shape[1])

    def log_prob(self, y: Any) -> Tensor:
        """The log predictive density of each row's targets, [N]."""
        z = (self.targets(y) - self.mean) / self.std
        return (-0.5 * z**2 - self.std.log() - 0.5 * math.log(2 * math.pi)).sum(-1)


Prediction = ClassPrediction | RegressionPrediction


def _matching(y: Any, predicted: Tensor) -> Tensor:
    y = as_tensor("y", y).to(predicted.device)
    if len(y) != len(predicted):
        raise ValueError(f"There are {len(predicted)} predictions but {len(y)} targets.")
    return y
