"""The user's units, for a network that was trained on standardised data."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyrobcnn.inference.prediction import RegressionPrediction
from pyrobcnn.models.scaling import mean_and_scale


@dataclass(frozen=True)
class Units:
    """Held in float64, because a timestamp, say, does not survive float32 before it is centred."""

    x_mean: Tensor
    x_scale: Tensor
    y_mean: Tensor | None = None  # None for class labels
    y_scale: Tensor | None = None

    @classmethod
    def of(cls, x: Tensor, y: Tensor | None = None) -> "Units":
        targets = () if y is None else mean_and_scale(y.double().reshape(len(y), -1))
        return cls(*mean_and_scale(x.double()), *targets)

    def inputs(self, x: Tensor) -> Tensor:
        if x.shape[1:] != self.x_mean.shape:
            raise ValueError(f"x must have shape [rows, {len(self.x_mean)}], but has {list(x.shape)}.")
        return (x - self.x_mean.to(x.device)) / self.x_scale.to(x.device)

    def targets(self, y: Tensor) -> Tensor:
        if self.y_mean is None or self.y_scale is None:
            return y
        return (y.reshape(len(y), -1) - self.y_mean) / self.y_scale

    def restore(self, prediction: Any) -> Any:
        if self.y_mean is None or self.y_scale is None:
            return prediction
        mean, scale = (t.to(prediction.mean.device) for t in (self.y_mean, self.y_scale))
        samples = prediction.samples
        return RegressionPrediction(
            mean=torch.addcmul(mean, scale, prediction.mean),
            std=scale * prediction.std,
            epistemic_std=scale * prediction.epistemic_std,
            samples=None if samples is None else mean + scale * samples[..., : len(mean)],
        )
