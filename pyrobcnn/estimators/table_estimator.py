"""What the two estimators of tables share: reading X, and choosing how to train."""

import sys
import zlib
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from typing import cast

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from sklearn.utils.validation import check_consistent_length, validate_data
from torch import Tensor

from pyrobcnn.data.tables import TableEncoder, read_training_table
from pyrobcnn.data.tables.typed import Columns, Frame, is_frame
from pyrobcnn.estimators import auto, series, tabular
from pyrobcnn.estimators.base import Estimator, Predicted
from pyrobcnn.estimators.methods import CLASSIFIER_METHODS, GP_METHODS
from pyrobcnn.estimators.task import Clock, TableTask, Trained
from pyrobcnn.estimators.wild import wild_rows
from pyrobcnn.inference.inputs import Stream, as_weights
from pyrobcnn.inference.raw import Raw
from pyrobcnn.messages import option, warn

_EMPTY = ("nan", "None", "<NA>", "NaT")


class TableEstimator(Estimator[Predicted]):
    method: str
    widths: Sequence[int] | None
    drop_prob: float | None
    device: str

    @staticmethod
    def _check_targets(y: object) -> None:
        if isinstance(y, str):
            raise ValueError(
                f"y takes the targets, not a column's name. Pass frame[{y!r}], and drop it from X."
            )
        values = np.asarray(y, dtype=object).ravel().tolist() if y is not None else []
        if empty := [
            at for at, value in enumerate(values) if str(value) in _EMPTY and not isinstance(value, str)
        ]:
            raise ValueError(f"y has {len(empty):,} NaN or empty value(s). Leave those rows out of X and y.")

    def _task(
        self, X: Raw, y: NDArray, sample_weight: ArrayLike | None, num_classes: int | None
    ) -> TableTask:
        """Fit the encoder, and set what scikit-learn expects of the columns."""
        if is_frame(X):
            frame, numbered = cast(Frame, X), np.zeros(len(y))
            check_consistent_length(range(len(frame)), y)
            table = read_training_table(frame, numbered, task="regression")
            x, self._encoder = table.x, table.encoder
            self._columns = [str(name) for name in frame.columns]
            validate_data(self, X, skip_check_array=True)
        else:
            x = validate_data(self, X, dtype=np.float64, ensure_min_samples=2)
            check_consistent_length(x, y)
            self._encoder, self._columns = TableEncoder.of_array(x), []
        self._seen = _fingerprints(x)
        weights = None if sample_weight is None else as_weights(np.asarray(sample_weight), len(x))
        settings = (self.device, self.verbose, self.epochs, self.widths, self.drop_prob)
        task = TableTask(torch.tensor(x), torch.tensor(y), weights, num_classes, self._draw_seed(), *settings)
        return replace(task, clock=Clock.of(self._encoder, task.x))

    def _train(self, task: TableTask, target: object, labels: Sequence[object] = ()) -> None:
        trained = train(self.method, task)
        trained.posterior.encoder = self._encoder.with_target(
            str(getattr(target, "name", None) or "y"), labels
        )
        self.method_ = self.method
        self._keep(trained)
        if self.verbose and self.method == "auto":
            print(f"auto chose {trained.chosen}", file=sys.stderr)

    def _check_unseen(self, x: NDArray | Stream) -> None:
        mostly_distinct = len(np.unique(self._seen)) > 0.9 * len(
            self._seen
        )  # else new rows repeat old ones too
        if mostly_distinct and (share := np.isin(_fingerprints(np.asarray(x)), self._seen).mean()) > 0.5:
            warn(
                f"{share:.0%} of these rows were given to fit. The guarantee needs rows that it has not seen."
            )

    def _inputs(self, X: Raw) -> NDArray:
        if isinstance(X, str | PathLike):
            return self._encoder.encode(X)
        if not self._columns:
            return validate_data(self, X, reset=False, dtype=np.float64)
        if not is_frame(X):  # an array with the columns of the frame that it was fitted on
            X = Columns(
                self._columns, validate_data(self, X, reset=False, dtype=None, ensure_all_finite=False)
            )
        return self._encoder.encode(cast(Frame, X))


def _fingerprints(x: NDArray) -> NDArray:
    return np.array([zlib.crc32(row.tobytes()) for row in x], dtype=np.uint32)


def train(method: str, task: TableTask, places: Sequence[str] | None = None) -> Trained:
    """`places` says where each row is, if not by its position."""
    if method in GP_METHODS and task.likelihood not in ("auto", "gaussian"):
        raise ValueError(
            f"A GP's noise is Gaussian and constant. For another likelihood, use one of {CLASSIFIER_METHODS}."
        )
    if task.weights is not None:
        kept = (task.weights > 0).nonzero()[:, 0]
        places = [f"row {row}" if places is None else places[row] for row in kept.tolist()]
        task = task.of_rows(kept)
    if task.num_classes is None:
        task = _checked(task, places, leave_out=method == "auto")
    if method == "series" and (lacking := series.obstacle(task)):
        raise ValueError(f"The model of a series needs {lacking}. Leave out " + option("method") + ".")
    if method == "series" or (method == "auto" and series.suits(task)):
        trained = series.choose(task, or_table=method == "auto")
    elif method == "auto":
        trained = auto.choose(task)
    else:
        weights = None if task.weights is None else task.weights / task.weights.mean()
        trained = tabular.train(method, replace(task, weights=weights))
    trained.posterior.fit_novelty(task.x)
    return trained


def _checked(task: TableTask, places: Sequence[str] | None, *, leave_out: bool) -> TableTask:
    """Point out targets that are constant or wild."""
    if (task.y == task.y[0]).all(0).any():
        warn(
            "The target has one value in every row, so there is nothing to learn. Check that "
            "it is the right one."
        )
    wild = wild_rows(task.x, task.y)
    left_out = wild.mistakes & (leave_out and task.likelihood == "auto")
    kept = wild.suspects & ~left_out
    if kept.any():
        advice = "They are kept. If they are mistakes, correct them, since they can spoil the fit."
        warn(f"{_far_targets(task.y, kept, places)} {advice}")
    if not left_out.any():
        return task
    advice = "They are left out of training. To keep them, pass " + option("likelihood", "student_t") + "."
    warn(f"{_far_targets(task.y, left_out, places)} {advice}")
    return task.of_rows(~left_out)


def _far_targets(y: Tensor, far: Tensor, places: Sequence[str] | None) -> str:
    """A sentence that names the first few of the rows that `far` marks."""
    rows = far.nonzero()[:, 0].tolist()
    listed = ", ".join(
        f"{_value(y[row])} in {f'row {row}' if places is None else places[row]}" for row in rows[:5]
    )
    more = f" and {len(rows) - 5} more" if len(rows) > 5 else ""
    return f"Some targets lie far from all the others, and no input explains it: {listed}{more}."


def _value(targets: Tensor) -> str:
    return "/".join(f"{value:g}" for value in targets.tolist())
