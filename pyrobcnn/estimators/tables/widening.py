"""How much variance a model must add for some held-out rows, such as those of a new level or a later time."""

import math
from typing import NamedTuple

import scipy
import torch
from torch import Tensor

from pyrobcnn.likelihoods.calibration import HeldOut

_STEP = 1 / 3  # between the log-factors at which the rows are scored
_REACH = 5.0
_FINER = 40  # points to which each step is interpolated


class Widening(NamedTuple):
    """The log density of n rows, [G, n], under factors on the spread that rise evenly from 1."""

    log_probs: Tensor

    @classmethod
    def of(cls, curve: HeldOut, calibration: float) -> "Widening":
        """From the rows' curve, and the factor that the model already has."""
        reach = _REACH if curve.search.scales_spread else curve.search.reach - math.log(calibration)
        grid = _STEP * torch.arange(max(2, 1 + int(reach / _STEP)), dtype=torch.float64)
        table = torch.stack([curve.log_probs(calibration * factor).cpu() for factor in grid.exp().tolist()])
        spline = scipy.interpolate.CubicSpline(grid.numpy(), table.nan_to_num(-1e9, neginf=-1e9).numpy())
        finer = torch.linspace(0, float(grid[-1]), 1 + _FINER * (len(grid) - 1), dtype=torch.float64)
        return cls(torch.from_numpy(spline(finer.numpy())))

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


def allowing_for(count: float) -> float:
    """What a variance that rests on so few things is multiplied by, for 95% intervals to hold one more."""
    return float((1 + 1 / count) * (scipy.stats.t.ppf(0.975, count + 1) / scipy.stats.norm.ppf(0.975)) ** 2)
