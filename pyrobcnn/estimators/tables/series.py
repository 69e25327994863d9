"""The default for series: which tables hold them, and a model of trend and season for those."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyrobcnn.data.tables.columns import Key, Level
from pyrobcnn.data.tables.series import marks_cases, mostly_one_step, size_obstacle
from pyrobcnn.estimators.tables import auto, targets
from pyrobcnn.estimators.tables.drift import looking_forward
from pyrobcnn.estimators.tables.series_words import in_words
from pyrobcnn.estimators.tables.task import Clock, TableTask, Trained, Trial
from pyrobcnn.evaluation import scores
from pyrobcnn.evaluation.naive import NaiveForecaster
from pyrobcnn.guides.series import SeriesGuide
from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction
from pyrobcnn.messages import warn
from pyrobcnn.models.series.model import SeriesGP
from pyrobcnn.models.series.panel import Panel
from pyrobcnn.models.series.state_space import Columns
from pyrobcnn.models.series.structure import Structure
from pyrobcnn.prediction.posterior import Posterior
from pyrobcnn.progress import progress_bar

COUNTS = ("poisson", "negative_binomial")
_FEWEST_SHARED_TIMES = 4  # among many series
_MOST_RIVAL_ROWS = 50_000  # on which a table's model is tried too


class Split(NamedTuple):
    """The positions of the rows before a stretch of time, and of those within it."""

    before: Tensor
    within: Tensor


class _Sorted(NamedTuple):
    panel: Panel
    order: NDArray  # the position in the task of each of its rows


def obstacle(task: TableTask) -> str | None:
    """What keeps this table from being series, if anything does."""
    if task.clock is None or task.clock.dated.double().mean() < 0.5:
        return "one column of dates that is mostly filled in, or a single input that is evenly spaced"
    if task.num_classes is not None or task.y.shape[1] > 1:
        return "one numeric target"
    if task.likelihood not in ("auto", *COUNTS):
        return "no named likelihood but one of counts"
    if any(isinstance(column, Level) for column in task.encoder.columns):
        return "no column of many levels, unless that tells the series apart"
    times = task.x[task.clock.dated, task.clock.column].numpy()
    num_others = len(columns_of(task).others)
    if not task.encoder.keys:
        return size_obstacle(times, num_others)
    return size_obstacle(times, num_others, _FEWEST_SHARED_TIMES)


def holds_cases(task: TableTask) -> bool:
    """Whether the rows of a table with a clock are separate cases, and not the steps of series."""
    clock = cast(Clock, task.clock)
    panel, _ = _sorted(task.of_rows(clock.dated))
    count = panel.starts[-2] if task.encoder.keys else len(panel.y)
    is_new = np.diff(panel.x[:count, clock.column], prepend=np.nan) != 0
    is_new[panel.starts[panel.starts < count]] = True
    num_others = len(columns_of(task).others)
    is_short = is_new.sum() < 2.5 * (len(panel.lengths) - 1)
    if is_short or marks_cases(is_new.cumsum(), num_others):
        return True
    # Events, such as orders, come when they come. With no other input, only a series can model them.
    gaps = np.diff(panel.x[:count, clock.column])[np.diff(panel.owners[:count]) == 0]
    return num_others > 0 and not mostly_one_step(gaps[gaps > 0])


def suits(task: TableTask) -> bool:
    """Whether `auto` tries a forecast."""
    return not obstacle(task) and not holds_cases(task)


def columns_of(task: TableTask) -> Columns:
    """The roles of the inputs of a table with a clock."""
    clock = cast(Clock, task.clock)
    others: list[int] = []
    for start, column in task.encoder.placed:
        if start != clock.column and not isinstance(column, Key):
            others += range(start, start + column.width)
    return Columns(clock.column, [*task.encoder.keys], others)


def dated(task: TableTask) -> TableTask:
    """The task as series, with a warning if that leaves out rows that have no date."""
    undated = (~cast(Clock, task.clock).dated).nonzero()[:, 0].tolist()
    if undated:
        warn(
            f"Left out of the series for having no date: {len(undated):,} of {len(task.x):,} rows, "
            f"first {task.place(undated[0])}."
        )
    return task.as_series()


def latest(task: TableTask, count: int = 1) -> list[Split]:
    """The last `count` stretches of each series, the latest first. None reaches into its first half."""
    clock = cast(Clock, task.clock)
    positions = clock.dated.nonzero()[:, 0]
    panel, order = _sorted(task.of_rows(positions))
    owners = panel.owners[: len(order)]
    is_new = np.diff(panel.x[: len(order), clock.column], prepend=np.nan) != 0
    ranks = (is_new | (np.diff(owners, prepend=-1) != 0)).cumsum()
    back = ranks[panel.lasts[owners]] - ranks
    num_times = 1 + back[panel.starts[: owners[-1] + 1]]
    usual = int(np.median(num_times))
    length = max(1, min(usual // (4 + count), max(24, usual // 50)))
    stretch = torch.from_numpy(
        np.where(back < num_times[owners] // 2, back // length, count)[order.argsort()]
    )
    return [Split(positions[stretch > index], positions[stretch == index]) for index in range(count)]


def choose(table: TableTask, *, or_table: bool) -> tuple[Trained, TableTask]:
    """Train a model of trend and season.

    With `or_table`, a table with other inputs gets the table's model if that forecasts clearly better.

    Returns:
        The model, and the task that it was trained on: series leave out the rows that have no date.
    """
    task = replace(table.as_series(), plain=None)
    _check_counts(task)
    held_out: Trial | partial[Trial] = partial(backtest, task)
    if or_table and columns_of(task).others and len(task.x) <= _MOST_RIVAL_ROWS:
        held_out = backtest(task)
        ((before, within),) = latest(table)
        cases = table.as_table()
        earlier = auto.choose(cases.of_rows(before)).on_encoded_rows()
        rival = earlier.posterior.predict(cases.x[within], seed=task.seed, progress=False)
        series_crps = scores.crps(cast(RegressionPrediction, held_out.prediction), held_out.y)
        table_crps = scores.crps(cast(RegressionPrediction, rival), held_out.y)
        if table_crps < 0.9 * series_crps:
            trained = looking_forward(auto.choose, cases)
            words = f"{trained.chosen} On the latest rows it beat a model of trend and season."
            return replace(trained, chosen=words, held_out=held_out._replace(prediction=rival)), cases
    task = dated(table)
    panel, order = _sorted(task)
    posterior = _fit(task, panel)
    return Trained(posterior, in_words(task, posterior, order), held_out), task


def backtest(task: TableTask) -> Trial:
    """Forecast the latest stretch, with a model that has not seen it and with the seasonal naive forecast."""
    ((before, within),) = latest(task)
    earlier = task.of_rows(before)
    panel, _ = _sorted(earlier)
    posterior = _fit(earlier, panel)
    x = task.x[within]
    baseline = NaiveForecaster(panel, columns_of(task), cast(SeriesGP, posterior.model).structure).predict(x)
    return Trial(posterior.predict(x, progress=task.progress), task.y[within], baseline)


def naive(earlier: TableTask, x: Tensor) -> RegressionPrediction:
    """The seasonal naive forecast of the rows `x`, which follow those of the task."""
    panel, _ = _sorted(earlier)
    return NaiveForecaster(panel, columns_of(earlier), _structure(earlier, panel)).predict(x)


def _check_counts(task: TableTask) -> None:
    wrong = ((task.y < 0) | (task.y != task.y.round()))[:, 0].nonzero()[:, 0].tolist()
    if task.likelihood in COUNTS and wrong:
        raise ValueError(
            f"The likelihood {task.likelihood} takes whole numbers from 0, but {task.place(wrong[0])} has "
            f"{task.y[wrong[0]].item():g}. Correct it, or leave the likelihood out."
        )


def _sorted(task: TableTask) -> _Sorted:
    time, keys, _ = columns_of(task)
    return _Sorted(*Panel.of(task.x.numpy(), task.y[:, 0].numpy(), task.row_weights.numpy(), time, keys))


def _structure(task: TableTask, panel: Panel) -> Structure:
    time, _, others = columns_of(task)
    return Structure.of(panel, time, others, is_date=cast(Clock, task.clock).is_date)


def _fit(task: TableTask, panel: Panel) -> Posterior:
    with progress_bar("series", shown=task.progress, unit="series", brief=True) as bar:
        bar.total = len(panel.lengths)
        time, keys, others = columns_of(task)
        whole, bounded = targets.series_kind(task.y)
        found = _structure(task, panel)
        model = SeriesGP(
            task.x.shape[1],
            time=time,
            structure=found,
            keys=keys,
            others=others,
            whole=whole,
            bounded=bounded,
        )
        model.keep(panel)
        guide = SeriesGuide(model)
        posterior = Posterior(model, guide).to(task.device)
        guide.learn(task.seed, bar.update)
    return posterior
