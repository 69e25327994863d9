"""The training rows of G series, and batches of them that a filter can run side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Batch(NamedTuple):
    """N rows of each of L series, in order of time. A shorter series repeats its last, with no weight."""

    series: NDArray  # [L]
    x: NDArray  # [N, L, Q]
    y: NDArray  # [N, L]
    weights: NDArray  # [N, L], 0 for a row that is not observed
    epochs: NDArray  # [N, L], the level shifts up to each row
    rows: NDArray  # [N, L], the position of each among the panel's rows, or else −1
    asked: NDArray  # [N, L], and among the rows that are asked about


class Asked(NamedTuple):
    """M rows that are asked about."""

    x: NDArray  # [M, Q]
    owners: NDArray  # [M], which of a batch's L series each belongs to
    positions: NDArray  # [M], among all that are asked about


@dataclass(frozen=True)
class Panel:
    """N rows, in order of series and then of time.

    If the series have keys, the last is a stand-in for any new one. It has one row, which has no weight.
    """

    x: NDArray  # [N, Q]
    y: NDArray  # [N]
    weights: NDArray  # [N]
    starts: NDArray  # [G + 1], each series' first row, and then N
    is_outlier: NDArray  # [N]
    is_shift: NDArray  # [N], whether the level jumps just before the row

    @classmethod
    def of(
        cls, x: NDArray, y: NDArray, weights: NDArray, time: int, keys: Sequence[int]
    ) -> tuple["Panel", NDArray]:
        """Sort a table into series.

        Args:
            x: The inputs, [N, Q].
            y: The targets, [N].
            weights: Of the rows, [N].
            time: The column of time.
            keys: The columns whose codes tell the series apart.

        Returns:
            The panel, and the position in the table of each of its rows.
        """
        order = np.lexsort([x[:, column] for column in (time, *reversed(keys))])
        x = x[order]
        y = y[order]
        weights = weights[order]
        if keys:
            stand_in = x[x[:, time].argmax()].copy()
            stand_in[[*keys]] = 2**32 - 1
            x = np.vstack([x, stand_in])
            y = np.append(y, 0)
            weights = np.append(weights, 0)
        changes = np.diff(x[:, [*keys]], axis=0).any(1)
        starts = np.concatenate([[0], 1 + np.flatnonzero(changes), [len(x)]])
        return cls(x, y, weights, starts, np.zeros(len(x), bool), np.zeros(len(x), bool)), order

    @property
    def lengths(self) -> NDArray:
        """The rows in each series, [G]."""
        return np.diff(self.starts)

    @property
    def lasts(self) -> NDArray:
        """Each series' last row, [G]."""
        return self.starts[1:] - 1

    @property
    def owners(self) -> NDArray:
        """The series of each row, [N]."""
        return np.arange(len(self.lengths)).repeat(self.lengths)

    @property
    def is_seen(self) -> NDArray:
        """Whether each row counts as an observation, [N]."""
        return (self.weights > 0) & ~self.is_outlier

    def total(self, values: NDArray) -> NDArray:
        """The sum over each series, [G], of a value for each row."""
        return np.add.reduceat(values.astype(float), self.starts[:-1])

    def find(self, keys: NDArray, columns: Sequence[int]) -> NDArray:
        """The series that each row of `keys`, [M, K], names in those columns. A new one is the stand-in."""
        if not columns:
            return np.zeros(len(keys), int)
        known = _as_text(self.x[self.starts[:-1]][:, [*columns]])
        wanted = _as_text(keys)
        found = np.searchsorted(known, wanted).clip(max=len(known) - 1)
        return np.where(known[found] == wanted, found, len(known) - 1)

    def rows_of(self, series: NDArray) -> tuple[NDArray, NDArray]:
        """The rows of those series in turn, and for each row which of them it belongs to."""
        lengths = self.starts[series + 1] - self.starts[series]
        owners = np.arange(len(series)).repeat(lengths)
        return self.starts[series][owners] + ranks_within(owners), owners

    def batch(
        self,
        series: NDArray,
        time: int,
        *,
        direction: int = 1,
        asked: Asked | None = None,
        among: NDArray | None = None,
    ) -> Batch:
        """Lay some series side by side.

        Args:
            series: L of them, which may repeat.
            time: The column of time.
            direction: 1 starts from the earliest row, and −1 from the latest.
            asked: Rows to put among the training rows.
            among: Keep only the training rows that lie these many rows before their series' last.
        """
        rows, owners = self.rows_of(series)
        shifts = self.is_shift[rows].cumsum()
        epochs = shifts - shifts[np.searchsorted(owners, owners)]
        if among is not None:
            kept = np.isin(self.starts[series + 1][owners] - 1 - rows, among)
            rows, owners, epochs = (values[kept] for values in (rows, owners, epochs))
        weights = self.weights[rows] * ~self.is_outlier[rows]
        columns = [self.x[rows], self.y[rows], weights, epochs, rows, np.full(len(rows), -1)]
        return _side_by_side(series, columns, owners, asked, time, direction)

    def edge(self, series: NDArray, time: int, direction: int, asked: Asked) -> Batch:
        """As `batch`, but with only the training row at which that direction ends, and that not observed."""
        rows = self.starts[series + 1] - 1 if direction == 1 else self.starts[series]
        zeros = np.zeros(len(rows), int)
        columns = [self.x[rows], zeros, zeros, zeros, zeros - 1, zeros - 1]
        return _side_by_side(series, columns, np.arange(len(rows)), asked, time, direction)


def _side_by_side(
    series: NDArray, columns: list[NDArray], owners: NDArray, asked: Asked | None, time: int, direction: int
) -> Batch:
    """From the fields of a batch, with the rows of all its series in one long column."""
    if asked is not None:
        zeros = np.zeros(len(asked.x), int)
        new = [asked.x, zeros, zeros, zeros, zeros - 1, asked.positions]
        columns = [np.concatenate(pair) for pair in zip(columns, new, strict=True)]
        owners = np.concatenate([owners, asked.owners])

    order = np.lexsort([direction * np.arange(len(owners)), direction * columns[0][:, time], owners])
    lengths = np.bincount(owners)
    steps = np.arange(lengths.max())[:, None]
    grid = order[lengths.cumsum() - lengths + np.minimum(steps, lengths - 1)]
    is_real = steps < lengths
    x, y, weights, epochs, rows, positions = (column[grid] for column in columns)
    epochs = np.maximum.accumulate(epochs) if direction == 1 else epochs
    rows = np.where(is_real, rows, -1)
    return Batch(series, x, y, weights * is_real, epochs, rows, np.where(is_real, positions, -1))


def ranks_within(owners: NDArray) -> NDArray:
    """For sorted labels, [N], how many of the same come before each."""
    return np.arange(len(owners)) - np.searchsorted(owners, owners)


def chunks(lengths: NDArray, most_series: int, most_rows: int) -> Iterator[NDArray]:
    """The positions of some series, in groups of like length that pad to no more than `most_rows`."""
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        size = int(np.clip(most_rows // lengths[order[0]], 1, most_series))
        yield order[:size]
        order = order[size:]


def _as_text(codes: NDArray) -> NDArray:
    """Each row of codes, [M, K], as bytes that sort as the rows do."""
    return np.ascontiguousarray(codes, ">u4").view(f"S{4 * codes.shape[1]}")[:, 0]
