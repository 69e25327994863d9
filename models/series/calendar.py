"""The calendar, whose months and years are uneven. Times are days since 1970, on the local clock."""

import math
from typing import NamedTuple

import numpy as np
import scipy
from numpy.typing import NDArray

YEAR = 365.25
MONTH = YEAR / 12
PERIODS = {"day": 1.0, "week": 7.0, "month": MONTH, "year": YEAR}

_MOST_SPECIAL_DAYS = 32
_LEAST_Z = 3.9  # about what a tenth of all series would reach by chance, among so many kinds of day


def months(days: NDArray) -> NDArray:
    """The months since 1970, with the share of its own month that has passed at each time."""
    month = _dates(days).astype("datetime64[M]")
    start = month.astype("datetime64[D]").astype(float)
    end = (month + 1).astype("datetime64[D]").astype(float)
    return month.astype(float) + ((days - start) / (end - start)).clip(0)


def is_monthly(days: NDArray, step: float) -> bool:
    """Whether times that are about `step` days apart keep to one part of the month."""
    if step < 27:
        return False
    share = months(np.unique(days)) % 1
    return bool(np.mean(np.abs(share - np.median(share)) < 0.15) > 0.9)


def kinds_of_day(days: NDArray) -> dict[str, NDArray]:
    """Each way to tell days apart by the calendar, with the code of each time's day."""
    date = _dates(days)
    month = date.astype("datetime64[M]")
    first = month.astype("datetime64[D]")
    following = (month + 1).astype("datetime64[D]")
    since = (date - first).astype(int)
    until = (following - date).astype(int) - 1
    of_year = month.astype(int) % 12
    weekday = date.astype(int) % 7
    is_workday = np.is_busday(date)
    return {
        "day of the month": since,
        "days left in the month": np.where(until < 3, until, -1),
        "first working day": np.where(is_workday & (np.busday_count(first, date) == 0), 0, -1),
        "last working day": np.where(is_workday & (np.busday_count(date, following) == 1), 0, -1),
        "weekday of the month": 7 * (since // 7) + weekday,
        "last weekday of the month": np.where(until < 7, weekday, -1),
        "date": 31 * of_year + since,
        "weekday of one month": 35 * of_year + 7 * (since // 7) + weekday,
        "last weekday of one month": np.where(until < 7, 7 * of_year + weekday, -1),
    }


def extra_working_days(days: NDArray) -> NDArray:
    """How many more of Monday to Friday the month of each time has than five in seven."""
    month = _dates(days).astype("datetime64[M]")
    first = month.astype("datetime64[D]")
    following = (month + 1).astype("datetime64[D]")
    return np.busday_count(first, following) - 5 / 7 * (following - first).astype(float)


class SpecialDay(NamedTuple):
    """A day that recurs, such as the last of each month, 25 December, or November's fourth Thursday."""

    kind: str  # of `kinds_of_day`
    code: int


def marked(special_days: list[SpecialDay], days: NDArray) -> NDArray:
    """Whether each of N times falls on each of the special days, [N, special days]."""
    if not special_days:
        return np.empty((len(days), 0))
    distinct, positions = np.unique(_dates(days).astype(float), return_inverse=True)
    codes = kinds_of_day(distinct)
    return np.column_stack([codes[kind] == code for kind, code in special_days]).astype(float)[positions]


def find_special_days(days: NDArray, residuals: NDArray) -> list[SpecialDay]:
    """The recurring days that stand out from their neighbours, the clearest first.

    The test is on ranks, so that one wild reading cannot make its date special.

    Args:
        days: N times.
        residuals: What the short seasons and the other inputs leave of the targets.
    """
    distinct, positions = np.unique(_dates(days).astype(float), return_inverse=True)
    daily = np.bincount(positions, residuals) / np.bincount(positions)
    excess = daily - scipy.ndimage.median_filter(daily, 15, mode="reflect")
    codes = kinds_of_day(distinct)
    is_plain = np.ones(len(distinct), dtype=bool)
    found: list[SpecialDay] = []
    while len(found) < _MOST_SPECIAL_DAYS and is_plain.sum() > 30:
        ranks = scipy.stats.rankdata(excess[is_plain])
        scores = scipy.special.ndtri((ranks - 0.5) / len(ranks))
        z, special = max(_clearest(kind, own[is_plain], scores) for kind, own in codes.items())
        if z < _LEAST_Z:
            break
        found.append(special)
        is_plain &= codes[special.kind] != special.code
    return found


def _clearest(kind: str, codes: NDArray, scores: NDArray) -> tuple[float, SpecialDay]:
    """The code whose days' normal scores are furthest from 0, with about the z-score of their mean."""
    counts = np.bincount(codes + 1, minlength=2)[1:]
    sums = np.bincount(codes + 1, scores, minlength=2)[1:]
    z = np.abs(sums) / np.sqrt(np.where(counts > 1, counts, math.inf))
    z -= 0.6 * (counts > 10)  # a day that comes often can afford a stricter test
    return float(z.max()), SpecialDay(kind, int(z.argmax()))


def _dates(days: NDArray) -> NDArray:
    return np.floor(days + 1e-7).astype("datetime64[D]")
