"""The user's units, for a network that was trained on standardised data."""

from dataclasses import dataclass
from typing import cast

from torch import Tensor

from pyrobcnn.likelihoods.calibration import HeldOut
from pyrobcnn.likelihoods.prediction import Prediction, shaped
from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction
from pyrobcnn.models.scaling import mean_and_scale
from pyrobcnn.rows import Inputs, single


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

    def inputs(self, x: Inputs) -> Tensor:
        x = single(x, "This model")
        if x.shape[1:] != self.x_mean.shape:
            raise ValueError(f"x must have shape [rows, {len(self.x_mean)}], but has {list(x.shape)}.")
        return (x - self.x_mean.to(x.device)) / self.x_scale.to(x.device)

    def targets(self, y: Tensor) -> Tensor:
        if self.y_mean is None or self.y_scale is None:
            return y
        return (shaped(y, self.y_mean.shape) - self.y_mean.to(y.device)) / self.y_scale.to(y.device)

    def restore(self, prediction: Prediction) -> Prediction:
        if self.y_mean is None or self.y_scale is None:
            return prediction
        numbers = cast(RegressionPrediction, prediction)
        mean, scale = (t.to(numbers.mean.device) for t in (self.y_mean, self.y_scale))
        samples = None if numbers.samples is None else mean + scale * numbers.samples[..., : len(mean)]
        return numbers.rescaled(mean, scale).changed(samples=samples)

    def restore_densities(self, held_out: HeldOut) -> HeldOut:
        log_volume = 0.0 if self.y_scale is None else float(self.y_scale.log().sum())
        return HeldOut(lambda factor: held_out.log_probs(factor) - log_volume, held_out.search)
