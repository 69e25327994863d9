"""What all the series of a table share: a clock, seasons and special days."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyrobcnn.models.series import calendar
from pyrobcnn.models.series.calendar import SpecialDay
from pyrobcnn.models.series.panel import Panel
from pyrobcnn.models.series.seasons import MOST_SEASONS, Season, beside, can_show, find_seasons, usual_step

_SEARCHED_SERIES = 12
_FEWEST_TIMES = 8
_SPARE_HARMONICS = 6
_LEAST_T = 4.5  # high, since differences overstate a regressor that alternates


class Clock(NamedTuple):
    """Counts time in the table's usual steps."""

    step: float
    in_months: bool = False  # whether the step is in the calendar's months, and not in the column's units

    @classmethod
    def of(cls, time: NDArray, owners: NDArray, *, is_date: bool) -> "Clock":
        """The clock of N times, which are in order within each of the series that `owners` names."""
        is_within = owners[1:] == owners[:-1]
        if not np.diff(time)[is_within].any():  # every series has a single time
            time = np.unique(time)
            is_within = np.ones(len(time) - 1, bool)
        step = usual_step(np.diff(time)[is_within])
        if is_date and calendar.is_monthly(time, step):
            return cls(round(step / calendar.MONTH), in_months=True)
        return cls(step)

    def steps(self, time: NDArray) -> NDArray:
        """The values of the column of time, in steps."""
        return (np.floor(calendar.months(time)) if self.in_months else time) / self.step

    @property
    def length(self) -> float:
        """Of a step, in the column's units."""
        return self.step * (calendar.MONTH if self.in_months else 1)


class Structure(NamedTuple):
    """The clock, and the patterns that follow it. Each series has its own amount of each pattern."""

    clock: Clock
    seasons: list[Season]
    special_days: list[SpecialDay]
    num_found: int  # the first seasons, which the data showed. The others are what the calendar suggests
    working_days: bool = False  # whether a month's value depends on how many it has

    @classmethod
    def of(cls, panel: Panel, time: int, others: Sequence[int], *, is_date: bool) -> "Structure":
        """Search the longer series, and the mean of them all, for seasons and special days.

        Args:
            panel: The rows.
            time: The column of time.
            others: The columns of the other inputs.
            is_date: Whether time is in days since 1970.
        """
        seen = panel.is_seen
        clock = Clock.of(panel.x[seen, time], panel.owners[seen], is_date=is_date)
        samples = [_Sample(*columns) for columns in _searched(panel, time, others)]
        samples = [sample for sample in samples if len(np.unique(sample.time)) >= _FEWEST_TIMES]
        if not samples:
            return cls(clock, [], [], 0)
        span = max(np.ptp(clock.steps(sample.time)) for sample in samples)
        expected = _calendar_seasons(clock, is_date=is_date)
        found = [
            sample.search(clock, expected, has_days=is_date and clock.length < 1.5) for sample in samples
        ]

        seasons = _agreed([own for own, _ in found], expected, span)
        num_found = len(seasons)
        if is_date:
            seasons += _spare_seasons(seasons, clock, span, many=len(samples) > 1)
        special_days = [day for _, days in found for day in days]
        agreed = [day for day in special_days if day in found[0][1] or special_days.count(day) > 1]
        working_days = clock == Clock(1, in_months=True) and samples[0].follows_working_days(clock, seasons)
        return cls(clock, seasons, [*dict.fromkeys(agreed)], num_found, working_days)

    @classmethod
    def from_saved(
        cls,
        clock: Sequence[float],
        seasons: Sequence[Season],
        days: Sequence[SpecialDay],
        num_found: int,
        working_days: bool = False,
    ) -> "Structure":
        """From the plain tuples that a file holds."""
        own = [Season(*season) for season in seasons]
        special_days = [SpecialDay(*day) for day in days]
        return cls(Clock(clock[0], bool(clock[1])), own, special_days, num_found, working_days)

    @property
    def num_effects(self) -> int:
        """The columns of `features` that follow the waves."""
        return len(self.special_days) + self.working_days

    @property
    def width(self) -> int:
        """The number of columns that `features` gives."""
        return 2 * sum(len(season.harmonics) for season in self.seasons) + self.num_effects

    def features(self, time: NDArray) -> NDArray:
        """The seasons' waves and the calendar's effects at N values of the column of time, [N, width]."""
        distinct, positions = np.unique(time, return_inverse=True)
        waves = [season.waves(self.clock.steps(distinct)) for season in self.seasons]
        effects = [2 * calendar.marked(self.special_days, distinct)]
        if self.working_days:
            effects.append(calendar.extra_working_days(distinct)[:, None])
        return np.hstack([*waves, *effects])[positions]


class _Sample(NamedTuple):
    """One series to search, in order of time."""

    time: NDArray
    y: NDArray
    others: NDArray

    def search(
        self, clock: Clock, expected: Sequence[Season], *, has_days: bool
    ) -> tuple[list[Season], list[SpecialDay]]:
        steps = clock.steps(self.time)
        y = _tamed(self.y, self.others)
        seasons = find_seasons(steps, y, self.others, expected)
        if not has_days:
            return seasons, []
        periods = [season.period for season in expected if season.period * clock.length < 15]
        short = [season.waves(steps) for season in seasons if season.period in periods]
        known = np.column_stack([np.ones(len(y)), self.others, *short])
        residuals = self.y - known @ np.linalg.lstsq(known, y, rcond=None)[0]
        days = calendar.find_special_days(self.time, residuals)
        if days:
            others = np.column_stack([self.others, calendar.marked(days, self.time)])
            seasons = find_seasons(steps, _tamed(self.y, others), others, expected)
        return seasons, days

    def follows_working_days(self, clock: Clock, seasons: Sequence[Season]) -> bool:
        """Whether they explain the changes from month to month, beside the seasons and the other inputs."""
        waves = [season.waves(clock.steps(self.time)) for season in seasons]
        known = np.diff(np.column_stack([np.arange(len(self.y)), self.others, *waves]), axis=0)
        pair = np.diff(np.column_stack([calendar.extra_working_days(self.time), self.y]), axis=0)
        days, y = (pair - known @ np.linalg.lstsq(known, pair, rcond=None)[0]).T
        degrees = len(y) - known.shape[1] - 1
        explained = (days @ y) ** 2 / max(days @ days, 1e-9)
        return bool(degrees > 10 and explained * degrees > _LEAST_T**2 * (y @ y - explained))


def _searched(panel: Panel, time: int, others: Sequence[int]) -> list[tuple[NDArray, NDArray, NDArray]]:
    """The times, standardised targets and other inputs of the mean of the series, and of some long ones."""
    seen = panel.is_seen
    owners = panel.owners[seen]
    times = panel.x[seen, time]
    inputs = panel.x[:, [*others]][seen]
    inputs = (inputs - inputs.mean(0)) / np.where(inputs.std(0) > 0, inputs.std(0), 1)
    counts = np.bincount(owners)
    y = panel.y[seen]
    if y.min() >= 0 and y.any():
        y = np.arcsinh(y * (3 * counts / np.bincount(owners, y).clip(1e-300))[owners])
    y = y - (np.bincount(owners, y) / counts)[owners]
    y = y / np.sqrt(np.bincount(owners, y**2) / counts).clip(1e-12)[owners]
    if len(counts) == 1:
        return [(times, y, inputs)]

    distinct, positions = np.unique(times, return_inverse=True)
    sizes = np.bincount(positions)
    means = np.column_stack([np.bincount(positions, column) / sizes for column in (y, *inputs.T)])
    is_full = sizes >= np.median(sizes) / 2
    found = [(distinct[is_full], means[is_full, 0], means[is_full, 1:])]
    longer = np.flatnonzero(counts >= np.median(counts))
    for series in np.unique(longer[np.linspace(0, len(longer) - 1, _SEARCHED_SERIES).astype(int)]):
        own = slice(*np.searchsorted(owners, [series, series + 1]))
        found.append((times[own], y[own], inputs[own]))
    return found


def _tamed(y: NDArray, others: NDArray) -> NDArray:
    """With its rare jumps cut down, since one spike or shift would hide any season."""
    changes = np.diff(y)
    inputs = np.diff(others, axis=0)
    explained = inputs @ np.linalg.lstsq(inputs, changes, rcond=None)[0]
    excess = changes - explained
    limit = 3 * np.quantile(np.abs(excess), 0.9) or math.inf
    return y[0] + np.append(0, (explained + excess.clip(-limit, limit)).cumsum())


def _calendar_seasons(clock: Clock, *, is_date: bool) -> list[Season]:
    """The periods to expect. Numbers that rise in small steps may count years."""
    if not is_date:
        return [Season(1 / clock.step, [])]
    return [
        Season(days / clock.length, [], clock.length * (name == "month"))
        for name, days in calendar.PERIODS.items()
    ]


def _agreed(found: Sequence[Sequence[Season]], expected: Sequence[Season], span: float) -> list[Season]:
    """The seasons that most of the searches found. The first search's count double."""
    if len(found) == 1:
        return list(found[0])
    votes = [season for seasons in (found[0], *found) for season in seasons]
    periods = [season.period for season in expected]
    agreed: list[Season] = []
    while votes and len(agreed) < MOST_SEASONS:
        alike = [[other for other in votes if abs(other.period / one.period - 1) < 0.02] for one in votes]
        best = max(alike, key=lambda group: len(group) + (group[0].period in periods))
        if len(best) + (best[0].period in periods) < min(3, len(found) // 3):
            break
        votes = [season for season in votes if season not in best]
        own = [season.period for season in best]
        typical = max(best, key=lambda season: own.count(season.period))
        season = beside(agreed, typical, span, max(len(season.harmonics) for season in best))
        agreed += [season] * bool(season.harmonics)
    return agreed


def _spare_seasons(seasons: Sequence[Season], clock: Clock, span: float, *, many: bool) -> list[Season]:
    """A year is too long to show clearly in a few cycles, and of many series some may have a day or a week.

    The model shrinks a season that is not there.
    """
    spare: list[Season] = []
    for name in ("day", "week", "year") if many else ("year",):
        period = calendar.PERIODS[name] / clock.length
        is_found = any(math.isclose(season.period, period, rel_tol=0.02) for season in seasons)
        if can_show(period, span) and not is_found:
            season = beside([*seasons, *spare], Season(period, []), span, _SPARE_HARMONICS)
            spare += [season] * bool(season.harmonics)
    return spare
