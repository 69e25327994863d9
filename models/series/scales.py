"""Each series' own units, and the W warps of its targets between which the evidence chooses."""

import math
from typing import NamedTuple

import numpy as np
import scipy
import torch
from numpy.typing import NDArray

from pyrobcnn.likelihoods.warp import Warp
from pyrobcnn.likelihoods.warped_mixture import Link
from pyrobcnn.models.series.panel import Panel, ranks_within

NUM_WARPS = 3  # the target itself, a scale that bends at its usual size, and its logarithm
_STRAIGHT = 1e12  # a knee this far out bends nothing
_GROWTH = (1.5, 20.0)  # times the largest target, past which a forecast stops growing exponentially
_MOST_ZEROS = 0.1  # of a series, beyond which its zeros are censored
_CENSORED_SPREAD = 3.0


class Scales(NamedTuple):
    """The model of a series sees (warp(y) − centre) / unit. Near its usual size that is a relative change."""

    knees: NDArray  # [G, W], as in `Warp`
    top: NDArray  # [G]
    floor: NDArray  # [G]
    centre: NDArray  # [G, W]
    unit: NDArray  # [G, W]
    level_spread: NDArray  # [G], the prior standard deviation of the level. Infinite if the data decide it
    is_censored: NDArray  # [G], whether a target says only which range its latent lies in
    input_centre: NDArray  # [G, R], of the other inputs
    input_unit: NDArray  # [G, R]

    @classmethod
    def of(cls, panel: Panel, others: NDArray, *, bounded: bool, whole: bool) -> "Scales":
        """The scales of a panel's series.

        Args:
            panel: The rows. Its outliers are ignored.
            others: Their other inputs, [N, R].
            bounded: Whether the table's targets are of a kind that is never negative.
            whole: Whether they are whole numbers.
        """
        traits = _Traits.of(panel, whole)
        size = traits.size
        is_bounded = (traits.lowest >= 0) & (bounded | (traits.zeros > 1))
        floor = np.where(is_bounded, 0, -math.inf)
        # A launch or a closure is a level shift, and says nothing of how the other rows vary.
        is_closure = (traits.spells < 3) & (traits.zeros < traits.num_rows) & (size > 10 * whole)
        is_censored = is_bounded & traits.has_many_zeros & ~is_closure

        knees = np.where(is_censored[:, None], traits.censored_knee(whole)[:, None], traits.knees(is_bounded))
        top = np.where(is_censored, 1, traits.growth.clip(*_GROWTH)) * np.maximum(traits.largest, size)
        centre = knees * np.arcsinh(traits.median[:, None] / knees)
        unit = size[:, None] / np.hypot(1, size[:, None] / knees)
        usual_latent = knees * np.arcsinh(size[:, None] / knees)
        unit[is_censored] = (whole + usual_latent[is_censored]) / 2
        level_spread = np.where(is_censored, _CENSORED_SPREAD, math.inf)

        inputs = _input_scales(panel, others)
        scales = cls(knees, top, floor, centre, unit, level_spread, is_censored, *inputs)
        if not traits.num_rows[-1]:
            scales._place_stand_in(_latest_levels(panel)[:-1], size[-1], whole)
        return scales

    def link(self, series: NDArray, warps: torch.Tensor, whole: bool) -> Link:
        """The link at N rows of those series, under the warp that each of P components takes, [P, N]."""
        knees, top, floor, centre, unit = (
            torch.from_numpy(values[series].T[..., None]).to(warps.device) for values in self[:5]
        )
        return Link(Warp(knees, top, floor, whole), centre, unit, warps[..., None].byte())

    def _place_stand_in(self, levels: NDArray, usual_size: float, whole: bool) -> None:
        """A new series starts at a level like those of the others, on a logarithmic scale if they allow."""
        count = len(levels)
        knee = _STRAIGHT * usual_size
        least_spread = usual_size
        if levels.min() >= 0 and levels.any():
            knee = least_spread = max(0.1 * levels[levels > 0].min(), 0.1 * whole)
        latents = knee * np.arcsinh(levels / knee)
        variance = (count * latents.var() + least_spread**2) / count
        margin = scipy.stats.t.ppf(0.975, count + 1) / scipy.stats.norm.ppf(0.975)
        self.knees[-1] = knee
        self.top[-1] = self.top[:-1].max()
        self.floor[-1] = self.floor[:-1].min()
        self.centre[-1] = latents.mean()
        self.unit[-1] = least_spread
        self.level_spread[-1] = margin * math.sqrt(variance * (1 + 1 / count)) / least_spread


class _Traits(NamedTuple):
    """Of the observed targets of each series, [G]."""

    num_rows: NDArray
    zeros: NDArray
    spells: NDArray  # of zeros
    lowest: NDArray
    least_positive: NDArray
    median: NDArray
    size: NDArray  # the median of those that are not 0, whatever their sign
    largest: NDArray
    growth: NDArray

    @classmethod
    def of(cls, panel: Panel, whole: bool) -> "_Traits":
        y = np.where(panel.is_seen, panel.y, np.nan)
        firsts = panel.starts[:-1]
        count = panel.total(panel.is_seen)
        lowest = np.nan_to_num(np.fmin.reduceat(y, firsts))
        largest = np.nan_to_num(np.fmax.reduceat(np.abs(y), firsts))
        follows_zero = np.roll(y, 1) == 0
        follows_zero[firsts] = False

        size = _medians(panel, np.where(y == 0, np.nan, np.abs(y)))
        usual_size = np.nanmedian(size) if largest.any() else 1.0
        size = np.nan_to_num(size, nan=1.0 if whole else usual_size)
        size[count == 0] = usual_size
        if lowest.min() < 0:  # then a few values that are near 0 say nothing of a series' size
            size = np.where(count < 12, np.maximum(size, usual_size), size)
        return cls(
            num_rows=count,
            zeros=panel.total(y == 0),
            spells=panel.total((y == 0) & ~follows_zero),
            lowest=lowest,
            least_positive=np.fmin.reduceat(np.where(y > 0, y, np.nan), firsts),
            median=np.nan_to_num(_medians(panel, y)),
            size=size,
            largest=largest,
            growth=_growth(panel, y),
        )

    @property
    def has_many_zeros(self) -> NDArray:
        return self.zeros > _MOST_ZEROS * self.num_rows

    def knees(self, is_bounded: NDArray) -> NDArray:
        """[G, W]. They are all straight for a series that has no logarithm."""
        is_positive = (self.lowest >= 0) & (self.lowest < self.largest)
        bends = (is_positive | (is_bounded & (self.num_rows < 3))) & ~self.has_many_zeros
        log_knee = np.where(self.lowest > 0, 0.1 * self.lowest, 0.3 * self.size)
        knees = np.column_stack([_STRAIGHT * self.size, self.size, log_knee])
        return np.where(bends[:, None], knees, knees[:, :1])

    def censored_knee(self, whole: bool) -> NDArray:
        """The noise of counts grows with their rate, so a series with small and large ones bends sooner."""
        if not whole:
            return 4 * self.size
        least = np.fmax(self.least_positive, 1)
        return np.maximum(0.5 * np.sqrt(self.size * least), np.where(self.size < 3 * least, 4, 2) * least)


def _medians(panel: Panel, values: NDArray) -> NDArray:
    """Of each series, [G], from a value for each row. It ignores NaN, and is NaN where there is no other."""
    ordered = values[np.lexsort([values, panel.owners])]
    counts = panel.total(~np.isnan(values)).astype(int)
    return ordered[panel.starts[:-1] + counts // 2]


def _growth(panel: Panel, y: NDArray) -> NDArray:
    """The factor by which each series' record grew in each of its last two quarters, at least, [G]."""
    quarters = 4 * ranks_within(panel.owners) // panel.lengths[panel.owners]
    records = [
        np.fmax.reduceat(np.where((quarters <= last) & (y > 0), y, np.nan), panel.starts[:-1])
        for last in (1, 2, 3)
    ]
    return np.nan_to_num(np.minimum(records[1] / records[0], records[2] / records[1]), nan=1)


def _latest_levels(panel: Panel) -> NDArray:
    is_late = panel.is_seen & (panel.lasts[panel.owners] - np.arange(len(panel.y)) < 12)
    return panel.total(panel.y * is_late) / panel.total(is_late).clip(1)


def _input_scales(panel: Panel, others: NDArray) -> tuple[NDArray, NDArray]:
    """Half of each input's range, to a power of 2 so that series with like inputs get the same."""
    own = np.maximum.reduceat(others, panel.starts[:-1]) - np.minimum.reduceat(others, panel.starts[:-1])
    is_telling = (own > 0) & (panel.lengths >= 12)[:, None]
    ranges = np.where(is_telling, own, np.ptp(others, axis=0))
    ranges = np.where(ranges > 0, ranges, 2)
    centre = others[panel.lasts]
    if not panel.weights[-1]:
        centre[-1] = others.mean(0)
    return centre, 2 ** np.round(np.log2(ranges / 2))
