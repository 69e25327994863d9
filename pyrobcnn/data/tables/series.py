"""Telling a series from a table of cases, by its inputs alone."""

from collections.abc import Sequence

import numpy as np

from pyrobcnn.data.tables.columns import Column, num_regressors

_FEWEST_TIMES = 12
MOST_OTHER_INPUTS = 20
_LEAST_REGULAR = 0.3  # of the gaps within a series, that must be the usual step


def is_series(columns: Sequence[Column], values: Sequence[np.ndarray]) -> bool:
    """Whether a table's rows are the steps of one series.

    They are if it has one column of dates, or if its only input is evenly spaced. Beside other columns,
    dates that mostly repeat or come at no regular step mark a table of cases.
    Rows with no date are not counted.

    Args:
        columns: The table's input columns.
        values: What each of them has read.
    """
    dates = [at for at, column in enumerate(columns) if column.kind == "date"]
    is_lone_number = len(columns) == 1 and columns[0].kind == "number"
    if len(dates) != 1 and not is_lone_number:
        return False
    clock = dates[0] if dates else 0
    times = values[clock][:, 0]
    times = times[~np.isnan(times)]
    num_others = sum(map(num_regressors, columns)) - columns[clock].width
    if size_obstacle(times, num_others):
        return False
    if is_lone_number:
        return columns[clock].width == 1 and is_evenly_spaced(times)
    if marks_cases(times, num_others):
        return False
    return num_others == 0 or mostly_one_step(np.diff(np.unique(times)))


def size_obstacle(times: np.ndarray, num_others: int, fewest_times: int = _FEWEST_TIMES) -> str | None:
    """What a series lacks, in words, if it has too few `times` [N] or too many other inputs."""
    if len(np.unique(times)) < fewest_times:
        return f"at least {fewest_times} different times"
    if num_others > MOST_OTHER_INPUTS:
        return f"at most {MOST_OTHER_INPUTS} inputs beside the date, counting one for each category"
    return None


def marks_cases(times: np.ndarray, num_others: int) -> bool:
    """Whether `times` [N] mostly repeat beside other inputs, as the dates in a table of cases do."""
    return num_others > 0 and len(np.unique(times)) <= len(times) / 2


def mostly_one_step(gaps: np.ndarray) -> bool:
    """Whether enough of the `gaps` between successive times, which are all positive, are the shortest."""
    if not len(gaps):
        return False
    step = np.quantile(gaps, 0.1, method="lower")
    return bool(np.mean(gaps < 1.2 * step) >= _LEAST_REGULAR)


def is_evenly_spaced(times: np.ndarray) -> bool:
    """Whether `times` [N], in any order, are all different and one step apart but for some gaps."""
    gaps = np.diff(np.sort(times))
    if len(gaps) < 2 or not gaps.all():
        return False
    steps = gaps / np.quantile(gaps, 0.5, method="lower")
    share_of_single_steps = np.mean(np.abs(steps - 1) < 0.1)
    return bool(share_of_single_steps > 0.6 and steps.min() > 0.9)
