"""What the series of a table learn from each other, and from their own outliers and shifts."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pyrobcnn.models.series.panel import Panel
from pyrobcnn.models.series.prior import NUM_TREND_STATES, default_prior
from pyrobcnn.models.series.scales import NUM_WARPS, Scales
from pyrobcnn.models.series.structure import Structure

_VAGUE = 0.1  # degrees of freedom, in the prior of a scale that the series itself decides
_FIXED = 1e6  # and of a censored series' scale, whose hyperparameters are sizes in its own units
_LEAST_SCALE = 1e-4  # of a series' usual step


@dataclass
class Population:
    """Point estimates, by empirical Bayes. A first dimension of 2 has other series, then censored ones.

    Attributes:
        span: Of a typical series, in steps.
        hyper: The mean and the standard deviation of the hyperparameters' prior, [2, 2, 2, H]: the default,
            and then the one that is learned for young series.
        warps: The probability of each warp under those two priors, [2, 2, W].
        scale: The degrees of freedom and the guess of each series' inverse-gamma prior for its scale, [G, 2].
        pattern: The mean state of the longer series, without their trends, [2, S].
        is_young: Whether each series is too short to show its own seasons, and so starts from that, [G].
        outliers: For each series, the share of new rows that will be outliers, and their size, [G, 2].
        shifts: The variance that its level gains from shifts, in each step to come, [G].
        slow_loadings: Of the surprises in each series' f on K factors that all share, [G, K].
        fast_loadings: The same for its noise.
    """

    span: NDArray
    hyper: NDArray
    warps: NDArray
    scale: NDArray
    pattern: NDArray
    is_young: NDArray
    outliers: NDArray
    shifts: NDArray
    slow_loadings: NDArray
    fast_loadings: NDArray

    @classmethod
    def of(cls, panel: Panel, scales: Scales, structure: Structure, time: int) -> "Population":
        """Before anything is learned: the default prior, and series that are independent."""
        count = len(panel.lengths)
        ends = structure.clock.steps(panel.x[[panel.starts[:-1], panel.lasts], time])
        spans = ends[1] - ends[0]
        span = max(np.quantile(spans[panel.total(panel.is_seen) > 0], 0.75), 1)
        hyper = np.stack([default_prior(structure, span, censored=kind).numpy() for kind in (False, True)])
        warps = np.stack([np.full(NUM_WARPS, 1 / NUM_WARPS), np.eye(NUM_WARPS)[0]])

        guess = np.where(scales.is_censored, 1, (_LEAST_SCALE * usual_steps(panel, scales)).clip(1e-14))
        scale = np.column_stack([np.where(scales.is_censored, _FIXED, _VAGUE), guess])

        num_states = NUM_TREND_STATES + structure.width + scales.input_unit.shape[1]
        periods = [season.period for season in structure.seasons]
        enough = min(2 * max(periods, default=0), 0.6 * span)
        is_young = (spans < enough) | (panel.total(panel.is_seen) < 12)
        return cls(
            span=np.array(float(span)),
            hyper=np.stack([hyper, hyper], 1),
            warps=np.stack([warps, warps], 1),
            scale=scale,
            pattern=np.zeros((2, num_states)),
            is_young=is_young & (count > 1),
            outliers=np.zeros((count, 2)),
            shifts=np.zeros(count),
            slow_loadings=np.zeros((count, 0)),
            fast_loadings=np.zeros((count, 0)),
        )


def usual_steps(panel: Panel, scales: Scales) -> NDArray:
    """The mean change from one row to the next in each series, [G], in its own units."""
    changes = np.where(np.diff(panel.owners) == 0, np.abs(np.diff(panel.y)), 0)
    return panel.total(np.append(0, changes)) / (panel.lengths - 1).clip(1) / scales.unit[:, 0]
