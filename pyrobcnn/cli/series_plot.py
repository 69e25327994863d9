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
    clock = cast(Clock, problem.task.clock)
    prediction = cast(RegressionPrediction, result.prediction)
    time = problem.task.x[:, clock.column].numpy()
    y = problem.y.numpy()
    if clock.is_date:
        time = (86_400_000 * time).astype("datetime64[ms]")
    tests = [test.numpy() for _, test in series.latest(problem.task, num_splits)]
    sizes = [len(test) for test in tests]
    order = time.argsort()
    latest = order[-sum(sizes) * 3 // 2 :]

    figure = Figure(figsize=(10, 5.5), layout="constrained")
    whole, end = figure.subplots(2, height_ratios=(1, 2))
    for ax, shown, marker_size in ((whole, order, 0), (end, latest, 2)):
        ax.plot(time[shown], y[shown], "k.-", linewidth=0.6, markersize=marker_size)
        ax.set_ylabel(problem.task.encoder.target[:30], parse_math=False)
        if clock.is_date:
            locator = AutoDateLocator()
            ax.xaxis.set_major_locator(locator)
            ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))

    columns = np.hstack([column.numpy() for column in (prediction.mean, *prediction.interval(0.95))])
    for test, part in zip(tests, np.split(columns, np.cumsum(sizes)), strict=False):
        mean, lower, upper = part[time[test].argsort()].T
        times = np.sort(time[test])
        end.axvline(times[0], color="0.5", linestyle=":", linewidth=1)
        end.plot(times, mean, "C0")
        end.fill_between(times, lower, upper, color="C0", alpha=0.2, lw=0)
    return figure
