"""Finding a series' seasons. Time is counted in the series' usual steps."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray

from pyrobcnn.models.gp.periodogram import find_peaks

_MOST_SEASONS, _MOST_HARMONICS, _MOST_IN_ALL = 3, 12, 20
# How much of a residual is left a step later, and how much of that a moving average takes back.
_MEMORIES = ((0.0, 0.0), (0.6, 0.0), (0.9, 0.0), (0.999, 0.0), (0.999, 0.4), (0.999, 0.7), (0.999, 0.9))
_WANDERING = slice(3, 6)
_COMMON = (4, 7, 12, 24, 52)
_SEARCHED_ROWS = 1000


class Season(NamedTuple):
    period: float
    harmonics: list[int]

    def waves(self, time: NDArray) -> NDArray:
        """The cosine and the sine of each harmonic, [N, 2 × harmonics]."""
        angles = 2 * math.pi / self.period * time[:, None] * np.array(self.harmonics)
        return np.stack([np.cos(angles), np.sin(angles)], 2).reshape(len(time), -1)


def usual_step(time: NDArray) -> float:
    """The mean of the gaps near the lower quartile, so that months count as a twelfth of a year."""
    gaps = np.diff(np.unique(time))
    return float(gaps[np.abs(gaps / np.quantile(gaps, 0.25, method="lower") - 1) < 0.2].mean())


def find_seasons(time: NDArray, y: NDArray, others: NDArray, calendar: Sequence[float]) -> list[Season]:
    """Add periods for as long as one improves the BIC of a regression on their harmonics.

    That regression has a polynomial trend, the `others` columns, and residuals with a memory, so that a
    wandering level does not pass for a long season. `time` is in order. `calendar` has periods to expect.
    """
    trend = np.polynomial.legendre.legvander(
        2 * (time - time[0]) / np.ptp(time) - 1, min(len(y) // 15 + 1, 6)
    )
    known, seasons = np.column_stack([trend, others]), list[Season]()
    while len(seasons) < _MOST_SEASONS:
        regressions = [_Regression(time, y, known, *memory) for memory in _MEMORIES]
        without, most, best = np.array([r.costs(np.empty((len(y), 0))) for r in regressions]), 0.0, None
        residual = y - known @ np.linalg.lstsq(known, y, rcond=None)[0]
        for period, penalty in _candidates(time, residual, calendar, 12 if seasons else 3.5):
            season = _beside(seasons, period, np.ptp(time), room=(len(y) - known.shape[1]) // 3)
            waves = season.waves(time) if season.harmonics else np.empty((len(y), 0))
            costs = np.array([r.costs(waves) for r in regressions])
            # Waves can stand in for a wandering level, so they must also help where the level may wander.
            gains = np.min(
                [without[some].min() - costs[some].min(0) for some in (slice(None), _WANDERING)], 0
            )
            if (count := int(gains.argmax())) and gains[count] - penalty > most:
                spare = max(count + 2, 6 * (period < 13))  # the model can shrink those that it does not need
                most, best = gains[count] - penalty, Season(period, season.harmonics[:spare])
        if best is None:
            break
        known, seasons = np.column_stack([known, best.waves(time)]), [*seasons, best]
    return seasons


class _Regression:
    def __init__(self, time: NDArray, y: NDArray, known: NDArray, memory: float, smoothing: float) -> None:
        self.smoothing = smoothing
        self.kept = memory ** np.maximum(np.diff(time), 0.05)[:, None]
        self.scale = np.sqrt((1 - self.kept**2) / (1 - memory**2))
        self.basis = scipy.linalg.orth(
            np.column_stack([self._whitened(known), smoothing ** np.arange(len(y) - 1)])
        )
        self.residual = self._beyond_known(y[:, None])[:, 0]

    def costs(self, waves: NDArray) -> NDArray:
        """The BIC with none of these harmonics, with the first, with two, and so on."""
        waves, count = self._beyond_known(waves), len(self.residual)
        root = scipy.linalg.cholesky(waves.T @ waves + 1e-6 * count * np.eye(waves.shape[1]), lower=True)
        explained = scipy.linalg.solve_triangular(root, waves.T @ self.residual, lower=True) ** 2
        left = self.residual @ self.residual - np.append(0, explained.cumsum()[1::2])
        fit = count * np.log(np.maximum(left / count, 1e-8)) + 2 * np.log(self.scale).sum()
        return fit + 2 * math.log(count) * np.arange(len(left))

    def _whitened(self, columns: NDArray) -> NDArray:
        return scipy.signal.lfilter(
            [1], [1, -self.smoothing], (columns[1:] - self.kept * columns[:-1]) / self.scale, 0
        )

    def _beyond_known(self, columns: NDArray) -> NDArray:
        columns = self._whitened(columns)
        return columns - self.basis @ (self.basis.T @ columns)


def _candidates(
    time: NDArray, residual: NDArray, calendar: Sequence[float], cycles: float
) -> Iterator[tuple[float, float]]:
    """Each period to try, with what it pays for having been searched for. Those must fit `cycles` times."""
    span, search = np.ptp(time), math.log(len(time))
    expected = [period for period in calendar if 1.9 < period <= (span + 1) / 1.5]
    # A few long cycles are easily mistaken for a trend, and so need stronger evidence.
    yield from ((period, 2 * search * (period > max(span / 4, 13))) for period in expected)
    found: dict[float, float] = dict.fromkeys(_COMMON, search)
    # The strongest peak may be a harmonic. Differences show a short season under a strong trend.
    latest, spread = (
        slice(-_SEARCHED_ROWS, None),
        np.random.default_rng(0).permutation(len(time))[:_SEARCHED_ROWS],
    )
    for times, values in ((time[spread], residual[spread]), (time[1:][latest], np.diff(residual)[latest])):
        (peak,) = find_peaks(times[:, None], values, 1)
        for period in (
            2 * math.pi * multiple / peak.frequency for multiple in (1, 2, 3, 4) if peak.frequency
        ):
            found = {round(period): 2 * search, period: 4 * search} | found
    for period, penalty in found.items():
        if 1.9 < period <= span / cycles and all(abs(period / other - 1) > 0.01 for other in expected):
            yield float(period), penalty


def _beside(seasons: Sequence[Season], period: float, span: float, room: int) -> Season:
    """With the harmonics that the sampling can show, and that those seasons don't already have."""
    taken = [harmonic / season.period for season in seasons for harmonic in season.harmonics]
    new = [
        harmonic
        for harmonic in range(1, min(int(period / 2 + 0.05), _MOST_HARMONICS) + 1)
        if all(abs(harmonic / period - other) > max(2 / span, 0.02 * other) for other in taken)
    ]
    return Season(period, new[: max(0, min(_MOST_IN_ALL - len(taken), room))])
