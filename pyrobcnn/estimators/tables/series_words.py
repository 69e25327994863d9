"""What the model of some series has found, in words."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

from pyrobcnn.data.names import listing
from pyrobcnn.estimators.tables.task import Clock, TableTask
from pyrobcnn.guides.series import SeriesGuide
from pyrobcnn.models.series.calendar import PERIODS
from pyrobcnn.models.series.scales import NUM_WARPS
from pyrobcnn.models.series.seasons import Season
from pyrobcnn.models.series.state_space import StateSpace
from pyrobcnn.prediction.posterior import Posterior

_SCALES = ("the target", "a scale between the target and its logarithm", "its logarithm")


def in_words(task: TableTask, posterior: Posterior, order: NDArray) -> str:
    """A few sentences. `order` has the position in the task of each of the model's rows."""
    guide = cast(SeriesGuide, posterior.guide)
    space = guide.model.space
    parts = _components(space, is_date=cast(Clock, task.clock).is_date)
    words = f"a GP of {parts}, for {_targets(space, guide.particles.warp.numpy())}."
    if space.columns.keys:
        names = listing([key.name for key in task.encoder.keys.values()])
        words += f" There is one for each of {len(space.panel.lengths) - 1:,} series, by {names}."
    for verb, noun, marks in (
        ("sets aside", "outlier", space.panel.is_outlier),
        ("follows", "level shift", space.panel.is_shift),
    ):
        rows = np.sort(order[marks[: len(order)]])
        if len(rows) == 1:
            words += f" It {verb} one {noun}, at {task.place(rows[0])}."
        elif len(rows):
            words += f" It {verb} {len(rows):,} {noun}s, the first at {task.place(rows[0])}."
    return words


def _components(space: StateSpace, *, is_date: bool) -> str:
    clock, seasons, special_days, num_found, working_days = space.structure

    def periods(some: Sequence[Season]) -> str:
        return " and ".join(_period(season.period * clock.length, is_date) for season in some)

    words = "a trend" if seasons else "a trend with no season"
    if num_found:
        words += f" and {'seasons' if num_found > 1 else 'a season'} of {periods(seasons[:num_found])}"
    if seasons[num_found:]:
        words += f", and perhaps a season of {periods(seasons[num_found:])}"
    if special_days:
        words += f", with {len(special_days)} special day{'s' * (len(special_days) > 1)} of the calendar"
    if working_days:
        words += ", with each month's working days"
    if space.columns.others:
        words += ", with a slope in each other input"
    return words


def _targets(space: StateSpace, warps: NDArray) -> str:
    scales = space.scales
    is_real = space.panel.total(space.panel.weights) > 0
    can_bend = scales.knees[:, -1] < scales.knees[:, 0]
    taken = (warps * can_bend[:, None])[is_real & ~scales.is_censored].ravel()
    names = [_SCALES[round(taken.mean() * 2 / (NUM_WARPS - 1))]] if len(taken) else []
    if scales.is_censored.any():
        names.append(f"{'counts' if space.whole else 'amounts'} that are often zero")
    return " and ".join(names)


def _period(period: float, is_date: bool) -> str:
    if not is_date:
        return f"{period:.4g}"
    for name, days in PERIODS.items():
        if math.isclose(period, days, rel_tol=1e-3):
            return f"a {name}"
    return f"{period:.4g} days"
