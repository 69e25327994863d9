"""The seasonal naive forecast, which any forecaster has to beat."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction

_MOST_GAPS = 3  # cycles in which a missing value is sought further back


class Rows(NamedTuple):
    """Rows of some series."""

    series: NDArray  # [N], codes
    steps: NDArray  # [N], their times


def seasonal_naive(past: Rows, y: NDArray, asked: Rows, periods: Sequence[int]) -> RegressionPrediction:
    """Repeat each series' last cycle, with the Gaussian errors of a seasonal random walk.

    A row whose place in the cycle was not seen repeats the last value.

    Args:
        past: N rows, in order of series and then of time.
        y: Their targets.
        asked: M later rows of the same series.
        periods: In steps. It takes the one that has repeated best, or with none the last value.
    """
    lasts = np.searchsorted(past.series, np.arange(past.series.max() + 1), side="right") - 1
    ends = past.steps[lasts]
    back = (ends[past.series] - past.steps).round().astype(np.int64)
    width = back.max() + 1
    slots = past.series * width + width - 1 - back

    def value(series: NDArray, back: NDArray) -> NDArray:
        wanted = series * width + width - 1 - back
        found = np.searchsorted(slots, wanted).clip(max=len(slots) - 1)
        return np.where((slots[found] == wanted) & (back < width), y[found], np.nan)

    squares = {period: (y - value(past.series, back + period)) ** 2 for period in {1, *periods}}
    squares = {period: own for period, own in squares.items() if not np.isnan(own).all()}
    seasonal = [period for period in periods if period in squares]
    period = min(seasonal, key=lambda period: np.nanmean(np.sqrt(squares[period])), default=1)

    ahead = (asked.steps - ends[asked.series]).round().astype(np.int64).clip(1)
    cycles = -(-ahead // period)
    mean = np.full(len(ahead), np.nan)
    for more in range(_MOST_GAPS):
        mean = np.where(np.isnan(mean), value(asked.series, (cycles + more) * period - ahead), mean)
    mean = np.where(np.isnan(mean), y[lasts[asked.series]], mean)

    variance = y[lasts] ** 2
    for own in (squares.get(1), squares.get(period)):  # each replaces the one before, where it is known
        if own is not None:
            counts = np.bincount(past.series, ~np.isnan(own))
            variance = np.where(
                counts > 0, np.bincount(past.series, np.nan_to_num(own)) / counts.clip(1), variance
            )
    std = np.sqrt(cycles * variance[asked.series])
    return RegressionPrediction.from_moments(mean, std.clip(1e-6 * std.max() + 1e-12))
