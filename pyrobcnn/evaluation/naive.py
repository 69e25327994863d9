"""The seasonal naive forecast, which any forecaster has to beat."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction
from pyrobcnn.models.series.model import SeriesGP
from pyrobcnn.models.series.panel import Panel
from pyrobcnn.models.series.state_space import Columns
from pyrobcnn.models.series.structure import Structure
from pyrobcnn.prediction.ensemble import Ensemble
from pyrobcnn.prediction.posterior import Posterior
from pyrobcnn.prediction.units import Units

_MOST_GAPS = 3  # cycles in which a missing value is sought further back
_SAME_TIME = 1e-3  # of a step


class Rows(NamedTuple):
    """Rows of some series."""

    series: NDArray  # [N], codes
    steps: NDArray  # [N], their times


class NaiveForecaster(NamedTuple):
    """The seasonal naive forecast from the training rows of some series, with the seasons found in them."""

    panel: Panel
    columns: Columns
    structure: Structure
    units: Units | None = None  # in which the panel holds its inputs

    @classmethod
    def beside(cls, predictor: Posterior | Ensemble) -> "NaiveForecaster | None":
        """From the rows that a model of series holds. It is None for any other model."""
        if isinstance(predictor, Ensemble):
            first = predictor.members[0]
            return cls.beside(first) if first.encoder in (None, predictor.encoder) else None
        model = predictor.model
        if not isinstance(model, SeriesGP):
            return None
        panel = model.space.panel
        if predictor.units is not None:
            targets = predictor.units.restore_values(torch.from_numpy(panel.y)[:, None])
            panel = replace(panel, y=targets[:, 0].numpy())
        return cls(panel, model.columns, model.structure, predictor.units)

    def reaches(self, x: Tensor) -> Tensor:
        """Which of the rows `x`, [M, Q], it can forecast: those that follow a known series' last row."""
        asked = self._placed(x)
        lasts = self.panel.lasts[asked.series]
        ends = self.structure.clock.steps(self.panel.x[lasts, self.columns.time])
        return torch.from_numpy((self.panel.weights[lasts] > 0) & (asked.steps > ends + _SAME_TIME))

    def predict(self, x: Tensor) -> RegressionPrediction:
        """Forecast rows that it `reaches`, [M, Q]."""
        panel = self.panel
        is_real = panel.weights > 0
        past = Rows(panel.owners[is_real], self.structure.clock.steps(panel.x[is_real, self.columns.time]))
        periods = [round(season.period) for season in self.structure.seasons]
        whole_weeks = [round(period * 364 / 365.25) for period in periods if period > 360]
        return seasonal_naive(past, panel.y[is_real], self._placed(x), periods + whole_weeks)

    def _placed(self, x: Tensor) -> Rows:
        inputs = (x if self.units is None else self.units.inputs(x)).numpy()
        series = self.panel.find(inputs[:, self.columns.keys], self.columns.keys)
        return Rows(series, self.structure.clock.steps(inputs[:, self.columns.time]))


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
