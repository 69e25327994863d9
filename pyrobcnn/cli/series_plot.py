"""The picture of a series in `compare`'s report."""

from typing import cast

import numpy as np
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from pyrobcnn.cli.problems import TableProblem
from pyrobcnn.estimators.tables import series
from pyrobcnn.estimators.tables.task import Clock
from pyrobcnn.evaluation.comparison import Result
from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction


def forecasts(problem: TableProblem, result: Result, num_splits: int) -> Figure:
    """The whole series above, and its end with each split's forecast below."""
    clock, prediction = cast(Clock, problem.task.clock), cast(RegressionPrediction, result.prediction)
    time, y = problem.task.x[:, clock.column].numpy(), problem.y.numpy()
    time = (86_400_000 * time).astype("datetime64[ms]") if clock.is_date else time
    tests, order = [test.numpy() for _, test in series.latest(problem.task, num_splits)], time.argsort()
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    whole, end = figure.subplots(2, height_ratios=(1, 2))
    for ax, shown in ((whole, order), (end, order[-sum(map(len, tests)) * 3 // 2 :])):
        ax.plot(time[shown], y[shown], "k.-", linewidth=0.6, markersize=2 * (ax is end))
        ax.set_ylabel(problem.table.encoder.target[:30], parse_math=False)
        if clock.is_date:
            ax.xaxis.set_major_locator(locator := AutoDateLocator())
            ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    columns = np.hstack([column.numpy() for column in (prediction.mean, *prediction.interval(0.95))])
    for test, part in zip(tests, np.split(columns, np.cumsum([*map(len, tests)])), strict=False):
        mean, lower, upper = part[time[test].argsort()].T
        times = np.sort(time[test])
        end.axvline(times[0], color="0.5", linestyle=":", linewidth=1)
        end.plot(times, mean, "C0")
        end.fill_between(times, lower, upper, color="C0", alpha=0.2, lw=0)
    return figure
