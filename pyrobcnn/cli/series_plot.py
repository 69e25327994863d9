"""The pictures of series in `compare`'s report."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from numpy.typing import NDArray

from pyrobcnn.cli.console import format_score
from pyrobcnn.cli.problems import TableProblem
from pyrobcnn.estimators.tables import series
from pyrobcnn.estimators.tables.task import Clock
from pyrobcnn.evaluation.comparison import Result
from pyrobcnn.evaluation.plots import has_font
from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction

_SHOWN = 6  # series in a grid


class Forecasts:
    """One method's forecasts of the latest stretches of a table's series.

    Args:
        problem: The table.
        num_splits: How many stretches were forecast.
        result: The method's.
        naive: The seasonal naive forecast's, if there is one.
    """

    def __init__(
        self, problem: TableProblem, num_splits: int, result: Result, naive: Sequence[Result]
    ) -> None:
        task = problem.task
        clock = cast(Clock, task.clock)
        self._task = task
        self._is_date = clock.is_date
        self._y = problem.y.numpy()
        self._time = task.x[:, clock.column].numpy()
        self._keys, owners = np.unique(task.x[:, [*task.encoder.keys]].numpy(), axis=0, return_inverse=True)
        self._owners = owners.ravel()
        self.count = len(self._keys)

        tests = [within for _, within in series.latest(task, num_splits)]
        self._tested = torch.cat(tests).numpy()
        self._splits = np.arange(num_splits).repeat([len(test) for test in tests])
        predictions = [cast(RegressionPrediction, own.prediction) for own in (result, *naive)]
        self._bands = np.hstack([predictions[0].mean, *predictions[0].interval(0.95)])
        self._crps = [self._by_series(own.crps(problem.y[self._tested])[:, 0].numpy()) for own in predictions]

    def largest(self) -> NDArray:
        """The series with the largest targets in the latest stretches."""
        return np.argsort(-self._by_series(np.abs(self._y[self._tested])))[: min(_SHOWN, self._num_tested)]

    def worst(self) -> NDArray:
        """Those with the largest CRPS, over the mean change from row to row before those stretches."""
        order = np.lexsort([self._time, self._owners])
        order = order[~np.isin(order, self._tested)]
        owners = self._owners[order]
        changes = np.abs(np.diff(self._y[order])) * (np.diff(owners) == 0)
        scales = np.bincount(owners[1:], changes, self.count) / np.bincount(owners).clip(1)
        ratios = self._crps[0] / scales.clip(1e-3 * np.median(scales) + 1e-12)
        return np.argsort(-ratios)[: min(_SHOWN, self._num_tested)]

    def share_won(self) -> float:
        """Of the series, on which the method has a lower CRPS than the seasonal naive forecast."""
        return float((self._crps[0] < self._crps[-1]).sum() / self._num_tested)

    def table(self, chosen: NDArray) -> list[list[str]]:
        """A header, and a row for each of those series. A browser has fonts that matplotlib lacks."""
        keys = self._task.encoder.keys.values()
        table = [
            ["panel", *(key.name for key in keys), *("CRPS", "seasonal naive's CRPS")[: len(self._crps)]]
        ]
        for panel, one in enumerate(chosen, 1):
            names = [key.levels[int(code)] for key, code in zip(keys, self._keys[one], strict=True)]
            table.append([str(panel), *names, *(format_score("crps", crps[one]) for crps in self._crps)])
        return table

    def whole_and_end(self) -> Figure:
        """A lone series above, and its end with each split's forecast below."""
        figure = Figure(figsize=(10, 5.5), layout="constrained")
        whole, end = figure.subplots(2, height_ratios=(1, 2))
        self._draw_rows(whole, self._time.argsort(), marker_size=0)
        self._draw_end(end, 0)
        for ax in (whole, end):
            ax.set_ylabel(self._task.encoder.target[:30], parse_math=False)
        return figure

    def grid(self, chosen: NDArray) -> Figure:
        """The ends of those series, with their forecasts."""
        num_rows = math.ceil(len(chosen) / 2)
        figure = Figure(figsize=(10, 2.2 * num_rows), layout="constrained")
        for panel, (one, cells) in enumerate(zip(chosen, self.table(chosen)[1:], strict=True), 1):
            ax = figure.add_subplot(num_rows, 2, panel)
            self._draw_end(ax, one)
            name = ", ".join(cells[1 : 1 + self._keys.shape[1]])[:50]
            title = f"{panel}. {name if has_font(name) else ''}"
            ax.set_title(title, loc="left", fontsize=10, parse_math=False)
        figure.supylabel(self._task.encoder.target[:30], fontsize=10, parse_math=False)
        return figure

    @property
    def _num_tested(self) -> int:
        return len(np.unique(self._owners[self._tested]))

    def _by_series(self, values: NDArray) -> NDArray:
        """The mean for each series, of a value for each tested row. It is NaN for one with no such row."""
        owners = self._owners[self._tested]
        counts = np.bincount(owners, minlength=self.count)
        return np.bincount(owners, values, self.count) / np.where(counts > 0, counts, np.nan)

    def _axis(self, rows: NDArray) -> NDArray:
        time = self._time[rows]
        return (86_400_000 * time).round().astype("datetime64[ms]") if self._is_date else time

    def _draw_rows(self, ax: Axes, rows: NDArray, marker_size: float) -> None:
        ax.plot(self._axis(rows), self._y[rows], "k.-", linewidth=0.6, markersize=marker_size)
        if self._is_date:
            locator = AutoDateLocator(minticks=3, maxticks=8)
            ax.xaxis.set_major_locator(locator)
            ax.xaxis.set_major_formatter(ConciseDateFormatter(locator))

    def _draw_end(self, ax: Axes, one: int) -> None:
        own = np.flatnonzero(self._owners == one)
        is_own = self._owners[self._tested] == one
        self._draw_rows(ax, own[self._time[own].argsort()][-max(is_own.sum() * 3 // 2, 24) :], marker_size=2)
        for split in np.unique(self._splits[is_own]):
            some = np.flatnonzero(is_own & (self._splits == split))
            some = some[self._time[self._tested[some]].argsort()]
            times = self._axis(self._tested[some])
            mean, lower, upper = self._bands[some].T
            ax.axvline(times[0], color="0.5", linestyle=":", linewidth=1)
            ax.plot(times, mean, "C0")
            ax.fill_between(times, lower, upper, color="C0", alpha=0.2, lw=0)
