"""A table with an estimator's settings, and what training on it gives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from pyrobcnn.data.tables import TableEncoder
from pyrobcnn.estimators.networks import FitOptions
from pyrobcnn.inference.ensemble import Ensemble
from pyrobcnn.inference.posterior import Posterior
from pyrobcnn.likelihoods.prediction import Prediction
from pyrobcnn.models.kernels import Kernel


class Clock(NamedTuple):
    """The input that counts time."""

    column: int
    is_date: bool  # and so in days

    @classmethod
    def of(cls, encoder: TableEncoder, x: Tensor) -> "Clock | None":
        """A table's one full column of dates, or its only input if that is evenly spaced but for gaps."""
        starts = accumulate((column.width for column in encoder.columns), initial=0)
        dates = [(at, c) for at, c in zip(starts, encoder.columns, strict=False) if c.kind == "date"]
        if len(dates) == 1 and dates[0][1].width == 1:
            return cls(dates[0][0], is_date=True)
        if x.shape[1] > 1 or len(x) < 3 or not (gaps := x[:, 0].sort().values.diff()).all():
            return None
        steps = gaps / gaps.median()
        is_even = ((steps - 1).abs() < 0.1).double().mean() > 0.6 and steps.min() > 0.9
        return cls(0, is_date=False) if is_even else None


@dataclass(frozen=True)
class TableTask:
    x: Tensor  # [N, Q]
    y: Tensor  # [N, D], or [N] for classes
    weights: Tensor | None
    num_classes: int | None  # None for regression
    seed: int
    device: str
    progress: bool
    epochs: int | None
    widths: Sequence[int] | None = None
    drop_prob: float | None = None
    likelihood: str = "auto"
    num_features: int | None = None
    kernel: str | Kernel | None = None
    clock: Clock | None = None

    def of_rows(self, rows: Tensor) -> "TableTask":
        return replace(
            self, x=self.x[rows], y=self.y[rows], weights=None if self.weights is None else self.weights[rows]
        )

    def fit_options(self) -> FitOptions:
        return {"seed": self.seed, "device": self.device, "progress": self.progress}

    def num_epochs(self, steps: float, batch_size: int) -> int:
        return self.epochs or max(2, round(steps / math.ceil(len(self.x) / batch_size)))


@dataclass(frozen=True)
class Trained:
    posterior: Posterior | Ensemble
    chosen: str  # in words
    # Of rows that it had not trained on: the prediction, their targets, and for a series the earlier targets.
    held_out: tuple[Prediction, Tensor] | tuple[Prediction, Tensor, Tensor] | None = None
    scores: dict[str, float] = field(default_factory=dict)  # each candidate's held-out log-likelihood
    weights: dict[str, float] = field(default_factory=dict)  # and its share of the mixture
