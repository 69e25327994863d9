"""Ridge regression on the TF-IDF of hashed n-grams, cross-fitted so that no row's score has seen its target.

N counts a table's rows, S the scores, and F the buckets that are known.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg
from sklearn.linear_model import Ridge

from pyrobcnn.data.tables.free_text import Prose, Sizes, Text
from pyrobcnn.progress import progress_bar

_LEAST_COUNT = 2  # of a known n-gram. So a model shows nothing of a name or a number that one row held
_MOST_BUCKETS = 2**17
_PENALTIES = (30.0, 10.0, 3.0, 1.0, 0.3, 0.1)
_ENOUGH_HELD = 2000  # rows, to choose the penalty on
_ENOUGH_EMPTY = 20  # cells, for a model to learn what being empty means
_COMMON = 0.02  # of the rows. A text that more of them hold is never shown as new
_VERY_FAMILIAR = 0.1  # of the texts, which all count as equally familiar
_TOLERANCE = 1e-3
_MOST_STEPS = 200


class Rows(NamedTuple):
    """What a column's scores are fitted on."""

    fingerprints: np.ndarray  # [N], of the texts
    targets: np.ndarray  # [N, S]
    others: np.ndarray  # [N, P], the other inputs, standardised
    weights: np.ndarray  # [N], with a mean of 1
    folds: np.ndarray  # [N]
    is_latest: np.ndarray  # [N]. Such rows test a model of the earlier ones, so no fold's fit may see them

    def where(self, keep: np.ndarray) -> "Rows":
        """The rows at which `keep`, bool [N], is true."""
        return Rows(*(values[keep] for values in self))


class _Split(NamedTuple):
    seen: np.ndarray  # bool [N]
    held: np.ndarray  # bool [N]


def cross_fit(column: Prose, rows: Rows, *, progress: bool) -> tuple[Text, np.ndarray]:
    """Learn to score a column of free text.

    Args:
        column: The n-grams of the texts.
        rows: The table.
        progress: Show a progress bar.

    Returns:
        The column that is fitted on all the rows, and each row's inputs, [N, width], from a fit that has not
        seen its fold.
    """
    is_filled = rows.fingerprints > 0
    filled = rows.where(is_filled)
    if filled.is_latest.sum() > len(filled.is_latest) / 2:  # the earlier rows have too little text to teach
        filled = filled._replace(is_latest=np.zeros_like(filled.is_latest))
    splits = _splits(filled)
    inputs = np.zeros((len(filled.fingerprints), rows.targets.shape[1] + 2))
    with progress_bar("text", len(splits) + 2, unit="fit", shown=progress, brief=True) as bar:
        penalty = _best_penalty(column, filled, splits)
        bar.update()
        for seen, held in splits:
            without = _Regression(column, filled.where(seen)).solve(penalty)
            inputs[held] = inputs_of(without, column, filled.fingerprints[held])
            bar.update()
        whole = _Regression(column, filled).solve(penalty)
        bar.update()

    reads_empty = bool((~is_filled).sum() >= _ENOUGH_EMPTY or not is_filled.any())
    each_row = np.zeros((len(is_filled), whole.width))
    each_row[is_filled] = inputs
    if not reads_empty:
        each_row[~is_filled] = np.median(inputs, axis=0)
    least = float(np.quantile(inputs[:, -1], _VERY_FAMILIAR)) if len(inputs) else 0.0
    each_row[:, -1] = each_row[:, -1].clip(least)
    return replace(whole, least_unfamiliar=least, reads_empty=reads_empty), each_row


def inputs_of(text: Text, column: Prose, fingerprints: np.ndarray) -> np.ndarray:
    """What `text` reads in the cells of `column` that have these fingerprints, [N, width]."""
    positions, each_row = np.unique(column.positions(fingerprints), return_inverse=True)
    return text.inputs(column.ngrams.of_texts(positions))[each_row]


class _Regression:
    """Of what a linear model of the other inputs leaves of the targets, on the texts' unit TF-IDF vectors."""

    def __init__(self, column: Prose, rows: Rows) -> None:
        self._column = column
        positions, each_row = np.unique(column.positions(rows.fingerprints), return_inverse=True)
        ngrams = column.ngrams.of_texts(positions)
        counts = ngrams.counts(np.bincount(each_row))
        common = np.flatnonzero(counts >= _LEAST_COUNT)
        self._buckets = np.sort(common[np.argsort(-counts[common], kind="stable")[:_MOST_BUCKETS]])
        self._ngrams = ngrams.in_buckets(self._buckets)
        self._unknown_idf = 1 + float(np.log1p(len(each_row)))
        self._idf = (self._unknown_idf - np.log1p(counts[self._buckets])).clip(1)

        norms = Sizes.of(ngrams, self._buckets, self._idf, self._unknown_idf).norm[:, None]
        self._precisions = np.bincount(each_row, rows.weights)[:, None] / norms**2
        sums = np.zeros((len(positions), rows.targets.shape[1]))
        if len(positions):
            self._base = Ridge(rows.others.shape[1], solver="lsqr")
            self._base.fit(rows.others, rows.targets, rows.weights)
            np.add.at(sums, each_row, rows.weights[:, None] * self._residuals(rows))
        self._right = self._idf[:, None] * self._ngrams.transposed_times(sums / norms)

    def solve(self, penalty: float) -> Text:
        """The column with the weights that are best under that penalty, by conjugate gradients."""
        shape = self._right.shape
        idf = self._idf[:, None]

        def normal_matrix_times(flat: np.ndarray) -> np.ndarray:
            scores = self._ngrams.times(idf * flat.reshape(shape))
            product = idf * self._ngrams.transposed_times(self._precisions * scores)
            return product.ravel() + penalty * flat

        operator = LinearOperator((self._right.size,) * 2, normal_matrix_times, dtype=np.float64)
        solution, _ = cg(operator, self._right.ravel(), rtol=_TOLERANCE, maxiter=_MOST_STEPS)
        return Text(
            self._column.name,
            "text",
            self._buckets.astype(np.int32),
            self._idf.astype(np.float32),
            self._unknown_idf,
            (idf * solution.reshape(shape)).astype(np.float32),
        )

    def error(self, penalty: float, held: Rows) -> float:
        """The weighted sum of the squared errors on other rows."""
        scores = inputs_of(self.solve(penalty), self._column, held.fingerprints)[:, :-2]
        return float(held.weights @ np.square(self._residuals(held) - scores).sum(1))

    def _residuals(self, rows: Rows) -> np.ndarray:
        return rows.targets - self._base.predict(rows.others).reshape(rows.targets.shape)


def _splits(rows: Rows) -> list[_Split]:
    """A fold's fit sees the other folds, but each text is hidden from one of the folds that hold it.

    So even where every text repeats, some rows show a model how far to trust the score of a new text.
    """
    folds = rows.folds
    _, each_row = np.unique(rows.fingerprints, return_inverse=True)
    lots = np.random.default_rng(0).random((len(folds), folds.max(initial=0) + 1))[each_row, folds]
    by_lot = np.argsort(lots)
    _, firsts = np.unique(each_row[by_lot], return_index=True)
    is_common = np.bincount(each_row)[each_row] > _COMMON * len(folds)
    new_in = np.where(is_common, folds, folds[by_lot[firsts]][each_row])
    is_earlier = ~rows.is_latest
    splits = [
        _Split(is_earlier & (folds != fold) & (new_in != fold), is_earlier & (folds == fold))
        for fold in np.unique(folds)
    ]
    return [split for split in (*splits, _Split(is_earlier, rows.is_latest)) if split.held.any()]


def _best_penalty(column: Prose, rows: Rows, splits: Sequence[_Split]) -> float:
    """Lower the penalty for as long as the held-out error falls."""
    trials = []
    for seen, held in splits:
        if seen.any() and not rows.is_latest[held].any():
            trials.append((_Regression(column, rows.where(seen)), rows.where(held)))
        if sum(len(unseen.weights) for _, unseen in trials) >= _ENOUGH_HELD:
            break
    best = _PENALTIES[0]
    least = np.inf
    for penalty in _PENALTIES:
        error = sum(regression.error(penalty, unseen) for regression, unseen in trials)
        if error >= least:
            break
        best = penalty
        least = error
    return best
