"""What the two estimators of tables share: reading X, and choosing how to train."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from typing import cast

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils.validation import check_consistent_length, validate_data

from pyrobcnn.data.tables import TableEncoder, read_training_table
from pyrobcnn.data.tables.sheet import Places
from pyrobcnn.data.tables.training import TrainingTable
from pyrobcnn.data.tables.typed import ArrayFrame, Frame, is_frame
from pyrobcnn.estimators.base import Estimator, Predicted
from pyrobcnn.estimators.tables.task import TableTask
from pyrobcnn.estimators.tables.text import inputs_under
from pyrobcnn.estimators.tables.training import train
from pyrobcnn.messages import warn
from pyrobcnn.prediction.inputs import Loadable, as_weights
from pyrobcnn.prediction.raw import Raw

_EMPTY = ("nan", "None", "<NA>", "NaT")


class TableEstimator(Estimator[Predicted]):
    """An estimator whose X is an array or a raw DataFrame."""

    method: str
    group: str | Sequence[str] | None
    time: str | None
    widths: Sequence[int] | None
    drop_prob: float | None
    device: str

    @staticmethod
    def _check_targets(y: object) -> None:
        if isinstance(y, str):
            raise ValueError(
                f"y takes the targets, not a column's name. Pass frame[{y!r}], and drop it from X."
            )
        if getattr(getattr(y, "dtype", None), "kind", None) in ("f", "i") and np.asarray(y).dtype != object:
            num_empty = int(np.isnan(np.asarray(y)).sum())
        else:
            values = np.asarray(y, dtype=object).ravel().tolist() if y is not None else []
            num_empty = sum(str(value) in _EMPTY and not isinstance(value, str) for value in values)
        if num_empty:
            raise ValueError(f"y has {num_empty:,} NaN or empty value(s). Leave those rows out of X and y.")

    def _task(
        self,
        X: Raw,
        y: NDArray,
        sample_weight: ArrayLike | None,
        target: object,
        labels: Sequence[object] = (),
    ) -> TableTask:
        """Fit the encoder, and set what scikit-learn expects of the columns.

        `y` holds numbers, or positions in `labels`. `target` is the user's own y, which may have a name.
        """
        group = [] if self.group is None else [str(name) for name in np.ravel(self.group)]
        time = None if self.time is None else str(self.time)
        if is_frame(X):
            frame = cast(Frame, X)
            check_consistent_length(range(len(frame)), y)
            table = read_training_table(frame, np.zeros(len(y)), task="regression", group=group, time=time)
            self._columns = [str(name) for name in frame.columns]
            validate_data(self, X, skip_check_array=True)
        elif group or time is not None:
            raise ValueError("group= and time= name columns, so X must be a DataFrame.")
        else:
            x = validate_data(self, X, dtype=np.float64, ensure_min_samples=2)
            check_consistent_length(x, y)
            table = TrainingTable(x, y, TableEncoder.of_array(x), None, Places("row", np.arange(len(x))))
            self._columns = []

        name = str(getattr(target, "name", None) or "y")
        weights = None if sample_weight is None else as_weights(np.asarray(sample_weight), len(y)).numpy()
        table = table._replace(y=y, encoder=table.encoder.with_target(name, labels), weights=weights)
        seed = self._draw_seed()
        task = TableTask.of(table, seed=seed, device=self.device, progress=self.verbose, epochs=self.epochs)
        return replace(task, widths=self.widths, drop_prob=self.drop_prob)

    def _train(self, task: TableTask) -> None:
        trained = train(self.method, task)
        self._seen = _fingerprints(inputs_under(cast(TableEncoder, trained.posterior.encoder), task).numpy())
        self.method_ = self.method
        self._keep(trained)
        if self.verbose and self.method == "auto":
            print(f"auto chose {trained.chosen}", file=sys.stderr)

    def _check_unseen(self, x: NDArray | Loadable) -> None:
        if len(np.unique(self._seen)) <= 0.9 * len(self._seen):  # then new rows repeat old ones too
            return
        share = np.isin(_fingerprints(np.asarray(x)), self._seen).mean()
        if share > 0.5:
            warn(
                f"{share:.0%} of these rows were given to fit. The guarantee needs rows that it has not seen."
            )

    def _inputs(self, X: Raw) -> NDArray:
        encoder = cast(TableEncoder, self.posterior_.encoder)
        if isinstance(X, str | PathLike):
            return encoder.encode(X)
        if not self._columns:
            return validate_data(self, X, reset=False, dtype=np.float64)
        if not is_frame(X):  # an array with the columns of the frame that it was fitted on
            values = validate_data(self, X, reset=False, dtype=None, ensure_all_finite=False)
            X = ArrayFrame(self._columns, values)
        return encoder.encode(cast(Frame, X))


def _fingerprints(x: NDArray) -> NDArray:
    """A hash of each row's bits."""
    hashes = np.zeros(len(x), np.uint64)
    for column in np.ascontiguousarray(x, np.float64).view(np.uint64).T:
        hashes = (hashes ^ column) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(32)
    return hashes.astype(np.uint32)
