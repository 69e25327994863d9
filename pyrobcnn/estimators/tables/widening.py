"""How much variance a model must add for some held-out rows, such as those of a new level or a later time."""

import math
from collections.abc import Callable
from typing import NamedTuple, cast

import scipy
import torch
from torch import Tensor

from pyrobcnn.likelihoods.class_prediction import ClassPrediction
from pyrobcnn.likelihoods.doubt import tempered
from pyrobcnn.likelihoods.prediction import Prediction
from pyrobcnn.prediction.blocks import held_out_curve
from pyrobcnn.prediction.predictor import Predictor

NUM_DRAWS = 10
_STEP = 1 / 3  # between the log-factors at which the rows are scored
_REACH = 5.0
_FINER = 40  # points to which each step is interpolated


class Widening(NamedTuple):
    """The log density of n rows, [G, n], under factors on the spread that rise evenly from 1."""

    log_probs: Tensor

    @classmethod
    def of(cls, log_probs: Callable[[float], Tensor]) -> "Widening":
        """From the rows' log densities, [n], as a function of the factor."""
        grid = torch.arange(0, _REACH, _STEP, dtype=torch.float64)
        table = torch.stack([log_probs(factor).cpu() for factor in grid.exp().tolist()])
        spline = scipy.interpolate.CubicSpline(grid.numpy(), table.nan_to_num(-1e9, neginf=-1e9).numpy())
        finer = torch.linspace(0, float(grid[-1]), 1 + _FINER * (len(grid) - 1), dtype=torch.float64)
        return cls(torch.from_numpy(spline(finer.numpy())))

    @classmethod
    def of_rows(
        cls, posterior: Predictor, x: Tensor, y: Tensor, class_shares: Tensor | None, seed: int
    ) -> "Widening":
        """Of a calibrated model at rows that it has not seen. A classifier comes with its `class_shares`."""
        if class_shares is None:
            curve = held_out_curve(posterior, x, y, NUM_DRAWS, seed)
            return cls.of(lambda factor: curve.log_probs(posterior.calibration * factor))
        prediction = posterior.predict(x, NUM_DRAWS, seed=seed, progress=False)
        return cls.of(lambda factor: less_sure(prediction, class_shares, factor).log_prob(y))

    def added(self, weights: Tensor, exposure: Tensor, least_gain: float = 0.0) -> float:
        """The κ under which the rows are likeliest, if each one's variance is multiplied by 1 + κ · exposure.

        Args:
            weights: How much each row counts, [n].
            exposure: [n] or [1], above 0.
            least_gain: The nats that a κ must gain over 0.
        """
        most = math.expm1(2 * (len(self.log_probs) - 1) * _STEP / _FINER) / float(exposure.min())
        kappas = torch.logspace(-3, math.log10(most), 200, dtype=torch.float64)
        log_factors = (kappas[:, None] * exposure).log1p() / 2
        nearest = (log_factors * _FINER / _STEP).round().long().clamp_max(len(self.log_probs) - 1)
        gains = (self.log_probs.take_along_dim(nearest, 0) - self.log_probs[0]) @ weights.double()
        return float(kappas[gains.argmax()]) if gains.max() > least_gain else 0.0


def less_sure(prediction: Prediction, class_shares: Tensor, factor: float) -> ClassPrediction:
    """A classifier's prediction, as a `Doubt` with that factor would leave it."""
    logits = cast(ClassPrediction, prediction).probs.double().clamp_min(1e-300).log()
    return ClassPrediction.from_probs(tempered(logits, class_shares, torch.tensor(factor)).softmax(1))


def allowing_for(count: float) -> float:
    """What a variance that rests on so few things is multiplied by, for 95% intervals to hold one more."""
    return float((1 + 1 / count) * (scipy.stats.t.ppf(0.975, count + 1) / scipy.stats.norm.ppf(0.975)) ** 2)
