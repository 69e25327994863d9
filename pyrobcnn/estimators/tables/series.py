"""The default for a series: which tables are one, and a model of trend and season for those."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from pyrobcnn.data.tables.series import FEWEST_TIMES, MOST_OTHER_INPUTS
from pyrobcnn.estimators.tables import auto, targets
from pyrobcnn.estimators.tables.task import Clock, TableTask, Trained
from pyrobcnn.evaluation import scores
from pyrobcnn.guides.series import SeriesGuide, affordable_rows
from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction
from pyrobcnn.messages import warn
from pyrobcnn.models.series.model import SeriesGP
from pyrobcnn.models.series.seasons import Season, find_seasons, usual_step
from pyrobcnn.prediction.ensemble import Ensemble
from pyrobcnn.prediction.posterior import Posterior
from pyrobcnn.prediction.units import Units
from pyrobcnn.progress import progress_bar
from pyrobcnn.seeding import Stream

_CALENDAR = {"day": 1.0, "week": 7.0, "month": 365.25 / 12, "year": 365.25}


class _Fitted(NamedTuple):
    posterior: Posterior | Ensemble
    words: str
    scale: str  # the likelier: the target, or its logarithm


def obstacle(task: TableTask) -> str | None:
    """What keeps this table from being a series, if anything does."""
    if task.clock is None or task.clock.dated.double().mean() < 0.5:
        return "one column of dates that is mostly filled in, or a single input that is evenly spaced"
    if task.num_classes is not None or task.y.shape[1] > 1 or task.likelihood != "auto":
        return "one numeric target, and no named likelihood"
    if len(_times(task).unique()) < FEWEST_TIMES:
        return f"at least {FEWEST_TIMES} different times"
    if task.as_series().x.shape[1] > 1 + MOST_OTHER_INPUTS:
        return f"at most {MOST_OTHER_INPUTS} inputs beside the date, counting one for each category"
    return None


def suits(task: TableTask) -> bool:
    """Whether `auto` tries a forecast. Beside other columns, dates that mostly repeat mark cases."""
    if obstacle(task):
        return False
    times = _times(task)
    return len(task.encoder.columns) == 1 or len(times.unique()) > len(times) / 2


def dated(task: TableTask) -> TableTask:
    """The task as a series. It says how many rows that leaves out."""
    undated = task.places[~cast(Clock, task.clock).dated.numpy()]
    if len(undated):
        warn(
            f"Left out of the series for having no date: {len(undated):,} of {len(task.x):,} rows, "
            f"first {undated[0]}."
        )
    return task.as_series()


def _times(task: TableTask) -> Tensor:
    clock = cast(Clock, task.clock)
    return task.x[clock.dated, clock.column]


def latest(task: TableTask, count: int = 1) -> list[tuple[Tensor, Tensor]]:
    """The rows before and within each of the last `count` stretches of time, the latest first."""
    clock = cast(Clock, task.clock)
    time = task.x[:, clock.column].where(clock.dated, -math.inf)
    times = _times(task).unique()
    length = max(1, min(len(times) // (4 + count), max(24, len(times) // 50)))
    edges = [math.inf, *(float(times[-length * (index + 1)]) for index in range(count))]
    return [
        ((time < start).nonzero()[:, 0], ((time >= start) & (time < end)).nonzero()[:, 0])
        for end, start in pairwise(edges)
    ]


def choose(table: TableTask, *, or_table: bool) -> tuple[Trained, TableTask]:
    """Train a model of trend and season.

    With `or_table`, one with other columns gets the table's model if that forecasts clearly better.

    Returns:
        The model, and the task that it was trained on: a series leaves out the rows that have no date.
    """
    task = table.as_series()
    whole = _fit(task)
    ((before, held),) = latest(task)
    earlier = task.of_rows(before)
    x = task.x[held]
    y = task.y[held]
    is_long = len(affordable_rows(len(task.x))) < len(task.x)  # then the latest rows hardly sway the scale
    forecast = _fit(earlier, whole.scale if is_long else None).posterior.predict(x, progress=False)
    if or_table and task.x.shape[1] > 1:
        rival = auto.choose(earlier).posterior.predict(x, seed=task.seed, progress=False)
        ours, theirs = (scores.crps(cast(RegressionPrediction, p), y) for p in (forecast, rival))
        if theirs < 0.9 * ours:
            trained = auto.choose(table)
            words = f"{trained.chosen} On the latest rows it beat a model of trend and season."
            return replace(trained, chosen=words, held_out=(rival, y, earlier.y)), table
    return Trained(whole.posterior.to(task.device), whole.words, (forecast, y, earlier.y)), dated(table)


def _fit(task: TableTask, only: str | None = None) -> _Fitted:
    """One model for the target and one for its logarithm, weighed by their evidence."""
    task = task.of_rows(task.x[:, cast(Clock, task.clock).column].argsort(stable=True))
    scales = targets.series_scales(task.x, task.y, _weights(task))
    scales = {only: scales[only]} if only in scales else scales
    some = affordable_rows(len(task.x))
    with progress_bar("series", shown=task.progress, unit="stage", brief=True) as bar:
        posteriors = {name: _unfitted(task, units) for name, units in scales.items()}
        with Stream(task.seed):
            log_evidences = [
                cast(SeriesGuide, posteriors[name].guide).learn(some, bar.update)
                + float(units.log_slope(task.y[some]).sum())
                for name, units in scales.items()
            ]
    shares = dict(zip(scales, torch.tensor(log_evidences).softmax(0).tolist(), strict=True))
    names = sorted((name for name in shares if shares[name] >= auto.LEAST_WEIGHT), key=shares.__getitem__)[
        ::-1
    ]
    best, members = posteriors[names[0]], [posteriors[name] for name in names]
    words = f"a GP of {_in_words(task, cast(SeriesGP, best.model).seasons)}, for {' and '.join(names)}."
    return _Fitted(Ensemble(members, [shares[n] for n in names]) if names[1:] else best, words, names[0])


def _weights(task: TableTask) -> Tensor:
    return torch.ones_like(task.y[:, 0]) if task.weights is None else task.weights


def _unfitted(task: TableTask, units: Units) -> Posterior:
    """With its seasons found. The rows are in order of time."""
    _, column, is_date, _ = cast(Clock, task.clock)
    x = units.inputs(task.x)
    y = units.targets(task.y)
    time, others = task.x[:, column].numpy(), np.delete(x.numpy(), column, 1)
    step = usual_step(time)
    calendar = _CALENDAR.values() if is_date else [1.0]  # numbers that rise in small steps may count years
    seasons = find_seasons((time - time[0]) / step, y[:, 0].numpy(), others, [p / step for p in calendar])
    model = SeriesGP(x.shape[1], time=column, step=step / float(units.x_scale[column]), seasons=seasons)
    model.start(x, y, _weights(task))
    posterior = Posterior(model, SeriesGuide(model))
    posterior.units = units
    return posterior


def _in_words(task: TableTask, seasons: Sequence[Season]) -> str:
    clock = cast(Clock, task.clock)
    step = usual_step(task.x[:, clock.column].numpy())

    def length(period: float) -> str:
        names = (f"a {name}" for name, days in _CALENDAR.items() if math.isclose(period, days, rel_tol=1e-3))
        return next(names, f"{period:.4g} days") if clock.is_date else f"{period:.4g}"

    periods = " and ".join(length(season.period * step) for season in seasons)
    cycles = f"and {'seasons' if seasons[1:] else 'a season'} of {periods}" if seasons else "with no season"
    return f"a trend {cycles}" + ", with a slope in each other input" * (task.x.shape[1] > 1)
