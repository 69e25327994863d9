"""A table with an estimator's settings, and what training on it gives."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import numpy as np
import torch
from sklearn.utils import check_random_state
from torch import Tensor

from pyrobcnn.data.tables import TableEncoder
from pyrobcnn.data.tables.columns import Quantity
from pyrobcnn.data.tables.series import is_evenly_spaced
from pyrobcnn.data.tables.sheet import Places
from pyrobcnn.data.tables.training import Encoded, TrainingTable
from pyrobcnn.estimators.networks import FitOptions
from pyrobcnn.likelihoods.prediction import Prediction
from pyrobcnn.locks import cached_property
from pyrobcnn.models.gp.kernels import Kernel
from pyrobcnn.prediction.derived import Derived
from pyrobcnn.prediction.ensemble import Ensemble
from pyrobcnn.prediction.posterior import Posterior

Seed = int | np.random.RandomState | None


def draw_seed(random_state: Seed) -> int:
    """The seed of a fit, from an estimator's `random_state` or the command line's --seed."""
    return int(check_random_state(random_state).randint(2**31 - 1))


class Clock(NamedTuple):
    """The column that counts time."""

    position: int  # among the encoder's columns
    column: int  # among the inputs
    is_date: bool  # and so in days
    dated: Tensor  # [N], which rows have a time


@dataclass(frozen=True, kw_only=True)
class TableTask:
    """An encoded table, and the settings to train on it with. The settings are `BayesianRegressor`'s."""

    encoder: TableEncoder
    x: Tensor  # [N, Q]
    y: Tensor  # [N, D], or [N] for classes
    weights: Tensor | None
    rows: Tensor  # [N], the position of each in the table that was read
    places: Places  # of that table's rows
    time: int | None  # as in `TrainingTable`
    plain: Callable[[], Encoded] | None
    group_names: Sequence[str]
    time_name: str | None
    seed: int
    device: str
    progress: bool
    epochs: int | None
    widths: Sequence[int] | None = None
    drop_prob: float | None = None
    likelihood: str = "auto"
    num_features: int | None = None
    kernel: str | Kernel | None = None

    @classmethod
    def of(
        cls, table: TrainingTable, *, seed: int, device: str, progress: bool, epochs: int | None
    ) -> "TableTask":
        """The task on a copy of the table's rows. The model's settings start at their defaults."""
        y = table.y if table.encoder.classes else table.y.reshape(len(table.y), -1)
        return cls(
            encoder=table.encoder,
            x=torch.tensor(table.x),
            y=torch.tensor(y),
            weights=None if table.weights is None else torch.tensor(table.weights),
            rows=torch.arange(len(y)),
            places=table.places,
            time=table.time,
            plain=table.plain,
            group_names=table.group_names,
            time_name=table.time_name,
            seed=seed,
            device=device,
            progress=progress,
            epochs=epochs,
        )

    @property
    def num_classes(self) -> int | None:
        """The number of classes, or None for regression."""
        return len(self.encoder.classes) or None

    @property
    def row_weights(self) -> Tensor:
        """The weight of each row, [N], which is 1 if none were given."""
        return self.x.new_ones(len(self.x)) if self.weights is None else self.weights

    @cached_property
    def clock(self) -> Clock | None:
        """The named time, the one column of dates, or the only column if that is evenly spaced."""
        columns = self.encoder.columns
        dates = [position for position, column in enumerate(columns) if column.kind == "date"]
        has_one_input = len(columns) == 1 and columns[0].width <= 1 + columns[0].indicator
        if self.time is None and len(dates) != 1 and not has_one_input:
            return None
        position = next(iter(dates), 0) if self.time is None else self.time
        start = self.encoder.starts[position]
        dated = torch.ones(len(self.x), dtype=torch.bool)
        if columns[position].indicator:
            dated = self.x[:, start + 1] == 0
        is_known_time = dates or self.time is not None or getattr(columns[position], "required", False)
        if is_known_time or is_evenly_spaced(self.x[dated, start].numpy()):
            return Clock(position, start, position in dates, dated)
        return None

    def of_rows(self, rows: Tensor) -> "TableTask":
        """The task on some of its rows, given by position or by a mask."""
        weights = None if self.weights is None else self.weights[rows]
        return replace(self, x=self.x[rows], y=self.y[rows], weights=weights, rows=self.rows[rows])

    def place(self, row: int) -> str:
        """Where one of its rows is in the user's table, such as "line 7"."""
        return self.places[int(self.rows[row])]

    def as_table(self) -> "TableTask":
        """The task with the keys of many series encoded as any other inputs are."""
        if self.plain is None:
            return self
        x, encoder = self.plain()
        encoder = replace(self.encoder, columns=encoder.columns, conventions=encoder.conventions)
        return replace(self, x=torch.from_numpy(x)[self.rows], encoder=encoder, time=None, plain=None)

    def as_series(self) -> "TableTask":
        """The rows that have a time, under an encoder that refuses any without."""
        assert self.clock is not None
        position, start, _, dated = self.clock
        column = cast(Quantity, self.encoder.columns[position])
        task = self.of_rows(dated)
        x = torch.cat([task.x[:, : start + 1], task.x[:, start + column.width :]], 1)
        encoder = self.encoder.with_column(position, replace(column, indicator=False, required=True))
        return replace(task, x=x, encoder=encoder)

    def fit_options(self) -> FitOptions:
        """The settings that `fit` takes as they are."""
        return {"seed": self.seed, "device": self.device, "progress": self.progress}

    def num_epochs(self, steps: float, batch_size: int) -> int:
        """The user's number of epochs, or else enough for about that many steps."""
        steps_per_epoch = math.ceil(len(self.x) / batch_size)
        return self.epochs or max(2, round(steps / steps_per_epoch))


class Trial(NamedTuple):
    """The prediction of rows that the model had not trained on."""

    prediction: Prediction
    y: Tensor
    baseline: Prediction | None = None  # what it has to beat. The default ignores the inputs
    kind: str = ""  # what sets the rows apart, such as "whose 'shop' is new"
    parts: Sequence["Trial"] = ()  # of other kinds of row


@dataclass(frozen=True)
class Trained:
    """A trained posterior, with an account of how it was chosen."""

    posterior: Posterior | Ensemble
    chosen: str  # in words
    # A `Trial` or its first two fields. If it takes a second model, a function that makes it.
    held_out: Trial | tuple[Prediction, Tensor] | Callable[[], Trial] | None = None
    scores: dict[str, float] = field(default_factory=dict)  # each candidate's held-out log-likelihood
    weights: dict[str, float] = field(default_factory=dict)  # and its share of the mixture
    derived: Derived | None = None  # what makes the posterior's inputs, until `on_encoded_rows`

    def on_encoded_rows(self) -> "Trained":
        """The same model, once its posterior has been given `derived`, if that does anything."""
        if self.derived is not None and (self.derived.has_doubts or self.derived.calendars):
            _attach(self.posterior, self.derived)
        return self


def _attach(posterior: Posterior | Ensemble, derived: Derived) -> None:
    if isinstance(posterior, Posterior):
        posterior.derived = derived
        return
    for member in posterior.members:
        _attach(member, derived)
