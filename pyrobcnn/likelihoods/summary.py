"""What a likelihood makes of the posterior over f, under one calibration and in the user's units."""

import copy
from collections.abc import Callable, Iterable
from typing import Protocol, Self

from torch import Tensor

from pyrobcnn.latent import Latent
from pyrobcnn.likelihoods.belief import Belief
from pyrobcnn.likelihoods.calibration import HeldOut
from pyrobcnn.likelihoods.doubt import Doubt
from pyrobcnn.likelihoods.prediction import Prediction

# From the positions of some rows and a range of draws, each chunk of those and its posterior over f.
Redraw = Callable[[Tensor, range], Iterable[tuple[Tensor, Latent]]]


class UserUnits(Protocol):
    """The way back from a model's standardised targets."""

    def restore(self, belief: Belief) -> Belief:
        """The belief about the user's targets."""

    def restore_values(self, values: Tensor) -> Tensor:
        """The user's targets, before any rounding."""


class Summary:
    """Turns a `Latent` at N rows into predictions, held-out densities and samples."""

    is_unbounded = False  # whether the targets may be any real number
    units: UserUnits | None = None  # of numeric targets, if the model's are standardised
    doubt: Doubt | None = None  # of the N rows, if they are a table's

    def at(self, rows: slice | Tensor) -> Self:
        """The summary of some of the rows."""
        if self.doubt is None:
            return self
        own = copy.copy(self)
        own.doubt = self.doubt.at(rows)
        return own

    def describe(self, f: Tensor) -> str:
        """What it predicts from rows like `f`. Only predictions that are described alike can be mixed."""
        raise NotImplementedError

    def predict(self, latent: Latent) -> Prediction:
        """The predictive distribution of each row."""
        raise NotImplementedError

    def predict_pooled(self, latent: Latent, entries: Tensor) -> Prediction:
        """The equal mixture of the rows that each column of `entries` names, each calibrated by itself."""
        return self.predict(latent).pooled(entries)

    def predict_adaptively(self, redraw: Redraw, rows: Tensor, most_draws: int) -> Prediction:
        """The same for the `rows`, with no more draws for each than settle its label."""
        raise ValueError("adaptive=True is for classification. Leave it out.")

    def held_out(self, latent: Latent, y: Tensor) -> HeldOut:
        """How probable `y` is, as a function of a further factor on the calibration."""
        raise NotImplementedError

    def sample(self, latent: Latent, num_samples: int, *, noise: bool) -> Tensor:
        """New targets, [T, N, ...], or without `noise` their expected values under each of T functions."""
        raise NotImplementedError

    def samples(self, draws: Tensor) -> Tensor:
        """Draws of f as a prediction's `samples` has them."""
        return draws

    def class_probs(self, latent: Latent) -> Tensor:
        """Each draw's probabilities, [T, N, C]."""
        raise ValueError("Only a classifier has class probabilities.")
