"""A table with an estimator's settings, and what training on it gives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from pyrobcnn.estimators.networks import FitOptions
from pyrobcnn.inference.ensemble import Ensemble
from pyrobcnn.inference.posterior import Posterior
from pyrobcnn.likelihoods.prediction import Prediction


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
    kernel: str | None = None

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
    held_out: tuple[Prediction, Tensor] | None = (
        None  # of rows that it had not trained on, with their targets
    )
    scores: dict[str, float] = field(default_factory=dict)  # each candidate's held-out log-likelihood
    weights: dict[str, float] = field(default_factory=dict)  # and its share of the mixture
