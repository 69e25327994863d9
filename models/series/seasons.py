"""Finding a series' seasons. Time is counted in the series' usual steps."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray

from pyrobcnn.models.gp.periodogram import find_peaks
from pyrobcnn.models.series.calendar import months

MOST_SEASONS = 3
_MOST_HARMONICS = 12
_MOST_IN_ALL = 20
# How much of a residual is left a step later, and how much of that a moving average takes back.
_MEMORIES = ((0.0, 0.0), (0.6, 0.0), (0.9, 0.0), (0.999, 0.0), (0.999, 0.4), (0.999, 0.7), (0.999, 0.9))
_WANDERING = slice(3, 6)
_COMMON = (4, 7, 12, 24, 52)
_SEARCHED_ROWS = 1000


class Season(NamedTuple):
    """A period, and the harmonics of it that the model has."""

    period: float
    harmonics: list[int]
    days_a_step: float = 0.0  # if given, the cycles are the calendar's own months, and time starts in 1970

    def waves(self, time: NDArray) -> NDArray:
        """The cosine and the sine of each harmonic, [N, 2 × harmonics]."""
        cycles = months(time * self.days_a_step) if self.days_a_step else time / self.period
        angles = 2 * math.pi * cycles[:, None] * np.array(self.harmonics)
        return np.stack([np.cos(angles), np.sin(angles)], 2).reshape(len(time), -1)


def usual_step(gaps: NDArray) -> float:
    """The mean of the gaps between times that lie near their lower quartile. Gaps of 0 are ignored."""
    gaps = gaps[gaps > 0]
    quartile = np.quantile(gaps, 0.25, method="lower")
    is_usual = np.abs(gaps / quartile - 1) < 0.2
    return float(gaps[is_usual].mean())


def find_seasons(time: NDArray, y: NDArray, others: NDArray, calendar: Sequence[Season]) -> list[Season]:
    """Add periods for as long as one improves the BIC of a regression on their harmonics.

    That regression has a polynomial trend, the `others` columns, and residuals with a memory, so that a
    wandering level does not pass for a long season. `time` is in order. `calendar` has periods to expect.
    """
    degree = min(len(y) // 15 + 1, 6)
    trend = np.polynomial.legendre.legvander(2 * (time - time[0]) / np.ptp(time) - 1, degree)
    known = np.column_stack([trend, others])
    seasons: list[Season] = []
    while len(seasons) < MOST_SEASONS:
        season = _next_season(time, y, known, seasons, calendar)
        if season is None:
            break
        seasons.append(season)
        known = np.column_stack([known, season.waves(time)])
    return seasons


def _next_season(
    time: NDArray, y: NDArray, known: NDArray, seasons: Sequence[Season], calendar: Sequence[Season]
) -> Season | None:
    """The season that most improves the BIC beside the `known` columns, if any does."""
    regressions = [_Regression(time, y, known, *memory) for memory in _MEMORIES]
    no_waves = np.empty((len(y), 0))
    without = np.array([regression.costs(no_waves) for regression in regressions])
    residual = y - known @ np.linalg.lstsq(known, y, rcond=None)[0]
    room = (len(y) - known.shape[1]) // 3
    best = None
    best_gain = 0.0
    for candidate, penalty in _candidates(time - time[0], residual, calendar, cycles=12 if seasons else 3.5):
        season = beside(seasons, candidate, np.ptp(time), room)
        waves = season.waves(time) if season.harmonics else no_waves
        costs = np.array([regression.costs(waves) for regression in regressions])
        # Waves can stand in for a wandering level, so they must also help where the level may wander.
        overall = without.min() - costs.min(0)
        if_wandering = without[_WANDERING].min() - costs[_WANDERING].min(0)
        gains = np.minimum(overall, if_wandering)
        count = int(gains.argmax())
        if count and gains[count] - penalty > best_gain:
            spare = max(count + 2, 6 * (season.period < 13))  # the model can shrink any needless ones
            best = season._replace(harmonics=season.harmonics[:spare])
            best_gain = gains[count] - penalty
    return best


class _Regression:
    """Least squares on the `known` columns, with ARMA(1, 1) residuals."""

    def __init__(self, time: NDArray, y: NDArray, known: NDArray, memory: float, smoothing: float) -> None:
        self.smoothing = smoothing
        self.kept = memory ** np.maximum(np.diff(time), 0.05)[:, None]
        self.scale = np.sqrt((1 - self.kept**2) / (1 - memory**2))
        transient = smoothing ** np.arange(len(y) - 1)
        self.basis = scipy.linalg.orth(np.column_stack([self._whitened(known), transient]))
        self.residual = self._beyond_known(y[:, None])[:, 0]

    def costs(self, waves: NDArray) -> NDArray:
        """The BIC with none of these harmonics, with the first, with two, and so on."""
        waves = self._beyond_known(waves)
        count = len(self.residual)
        root = scipy.linalg.cholesky(waves.T @ waves + 1e-6 * count * np.eye(waves.shape[1]), lower=True)
        explained = scipy.linalg.solve_triangular(root, waves.T @ self.residual, lower=True) ** 2
        left = self.residual @ self.residual - np.append(0, explained.cumsum()[1::2])
        fit = count * np.log(np.maximum(left / count, 1e-8)) + 2 * np.log(self.scale).sum()
        return fit + 2 * math.log(count) * np.arange(len(left))

    def _whitened(self, columns: NDArray) -> NDArray:
        innovations = (columns[1:] - self.kept * columns[:-1]) / self.scale
        return scipy.signal.lfilter([1], [1, -self.smoothing], innovations, 0)

    def _beyond_known(self, columns: NDArray) -> NDArray:
        columns = self._whitened(columns)
        return columns - self.basis @ (self.basis.T @ columns)


def _candidates(
    time: NDArray, residual: NDArray, calendar: Sequence[Season], cycles: float
) -> Iterator[tuple[Season, float]]:
    """Each period to try, with what it pays for having been searched for. Those must fit `cycles` times."""
    span = np.ptp(time)
    search = math.log(len(time))
    expected = [season for season in calendar if can_show(season.period, span)]
    # A few long cycles are easily mistaken for a trend, and so need stronger evidence.
    yield from ((season, 2 * search * (season.period > max(span / 4, 13))) for season in expected)
    found: dict[float, float] = dict.fromkeys(_COMMON, search)
    # The strongest peak may be a harmonic. Differences show a short season under a strong trend.
    latest = slice(-_SEARCHED_ROWS, None)
    spread = np.random.default_rng(0).permutation(len(time))[:_SEARCHED_ROWS]
    for times, values in ((time[spread], residual[spread]), (time[1:][latest], np.diff(residual)[latest])):
        (peak,) = find_peaks(times[:, None], values, 1)
        if not peak.frequency:
            continue
        for multiple in (1, 2, 3, 4):
            period = 2 * math.pi * multiple / peak.frequency
            found = {round(period): 2 * search, period: 4 * search} | found
    for period, penalty in found.items():
        if 1.9 < period <= span / cycles and all(abs(period / own.period - 1) > 0.01 for own in expected):
            yield Season(float(period), []), penalty


def can_show(period: float, span: float) -> bool:
    """Whether a series of that span can show a period that the calendar suggests."""
    return 1.9 < period <= (span + 1) / 1.5


def beside(seasons: Sequence[Season], candidate: Season, span: float, room: int) -> Season:
    """The candidate with up to `room` harmonics: those that the sampling can show and `seasons` lack."""
    period = candidate.period
    taken = [harmonic / season.period for season in seasons for harmonic in season.harmonics]
    new = [
        harmonic
        for harmonic in range(1, min(int(period / 2 + 0.05), _MOST_HARMONICS) + 1)
        if all(abs(harmonic / period - other) > max(2 / span, 0.02 * other) for other in taken)
    ]
    return candidate._replace(harmonics=new[: max(0, min(_MOST_IN_ALL - len(taken), room))])
