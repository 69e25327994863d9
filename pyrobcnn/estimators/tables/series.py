"""The default for a series: which tables are one, and a model of trend and season for those."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from pyrobcnn.data.tables.series import marks_cases, size_obstacle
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
    return size_obstacle(_times(task).numpy(), _num_other_inputs(task))


def suits(task: TableTask) -> bool:
    """Whether `auto` tries a forecast."""
    return not obstacle(task) and not marks_cases(_times(task).numpy(), _num_other_inputs(task))


def dated(task: TableTask) -> TableTask:
    """The task as a series, with a warning if that leaves out rows that have no date."""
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


def _num_other_inputs(task: TableTask) -> int:
    time = task.encoder.columns[cast(Clock, task.clock).position]
    return task.x.shape[1] - time.width


def latest(task: TableTask, count: int = 1) -> list[tuple[Tensor, Tensor]]:
    """The rows before and within each of the last `count` stretches of time, the latest first."""
    clock = cast(Clock, task.clock)
    time = task.x[:, clock.column].where(clock.dated, -math.inf)
    times = _times(task).unique()
    longest = max(24, len(times) // 50)
    length = max(1, min(len(times) // (4 + count), longest))
    starts = [float(times[-length * (index + 1)]) for index in range(count)]

    splits = []
    for end, start in pairwise([math.inf, *starts]):
        before = time < start
        within = (time >= start) & (time < end)
        splits.append((before.nonzero()[:, 0], within.nonzero()[:, 0]))
    return splits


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
    backtest = _fit(earlier, whole.scale if is_long else None)
    forecast = backtest.posterior.predict(x, progress=False)
    if or_table and task.x.shape[1] > 1:
        rival = auto.choose(earlier).posterior.predict(x, seed=task.seed, progress=False)
        series_crps = scores.crps(cast(RegressionPrediction, forecast), y)
        table_crps = scores.crps(cast(RegressionPrediction, rival), y)
        if table_crps < 0.9 * series_crps:
            trained = auto.choose(table)
            words = f"{trained.chosen} On the latest rows it beat a model of trend and season."
            return replace(trained, chosen=words, held_out=(rival, y, earlier.y)), table
    trained = Trained(whole.posterior.to(task.device), whole.words, (forecast, y, earlier.y))
    return trained, dated(table)


def _fit(task: TableTask, only: str | None = None) -> _Fitted:
    """One model for the target and one for its logarithm, weighed by their evidence."""
    time = task.x[:, cast(Clock, task.clock).column]
    task = task.of_rows(time.argsort(stable=True))
    scales = targets.series_scales(task.x, task.y, task.row_weights)
    if only in scales:
        scales = {only: scales[only]}

    rows = affordable_rows(len(task.x))
    log_evidences = []
    with progress_bar("series", shown=task.progress, unit="stage", brief=True) as bar:
        posteriors = {name: _unfitted(task, units) for name, units in scales.items()}
        with Stream(task.seed):
            for name, units in scales.items():
                log_evidence = cast(SeriesGuide, posteriors[name].guide).learn(rows, bar.update)
                log_jacobian = float(units.log_slope(task.y[rows]).sum())
                log_evidences.append(log_evidence + log_jacobian)
    probabilities = torch.tensor(log_evidences).softmax(0)
    shares = dict(zip(scales, probabilities.tolist(), strict=True))

    kept = [name for name in shares if shares[name] >= auto.LEAST_WEIGHT]
    names = sorted(kept, key=shares.__getitem__)[::-1]
    members = [posteriors[name] for name in names]
    seasons = cast(SeriesGP, members[0].model).seasons
    words = f"a GP of {_in_words(task, seasons)}, for {' and '.join(names)}."
    posterior = members[0] if len(members) == 1 else Ensemble(members, [shares[name] for name in names])
    return _Fitted(posterior, words, names[0])


def _unfitted(task: TableTask, units: Units) -> Posterior:
    """Find the seasons of rows that are in order of time, and start a model with them."""
    _, column, is_date, _ = cast(Clock, task.clock)
    x = units.inputs(task.x)
    y = units.targets(task.y)
    time = task.x[:, column].numpy()
    others = np.delete(x.numpy(), column, 1)
    step = usual_step(time)
    calendar = _CALENDAR.values() if is_date else [1.0]  # numbers that rise in small steps may count years
    periods = [period / step for period in calendar]
    seasons = find_seasons((time - time[0]) / step, y[:, 0].numpy(), others, periods)
    model = SeriesGP(x.shape[1], time=column, step=step / float(units.x_scale[column]), seasons=seasons)
    model.start(x, y, task.row_weights)
    posterior = Posterior(model, SeriesGuide(model))
    posterior.units = units
    return posterior


def _in_words(task: TableTask, seasons: Sequence[Season]) -> str:
    clock = cast(Clock, task.clock)
    step = usual_step(task.x[:, clock.column].numpy())

    words = "a trend with no season"
    if seasons:
        periods = " and ".join(_period_in_words(season.period * step, clock.is_date) for season in seasons)
        words = f"a trend and {'seasons' if len(seasons) > 1 else 'a season'} of {periods}"
    if task.x.shape[1] > 1:
        words += ", with a slope in each other input"
    return words


def _period_in_words(period: float, is_date: bool) -> str:
    if not is_date:
        return f"{period:.4g}"
    for name, days in _CALENDAR.items():
        if math.isclose(period, days, rel_tol=1e-3):
            return f"a {name}"
    return f"{period:.4g} days"
