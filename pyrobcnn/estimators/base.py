"""What the estimators share: a trained posterior, and the questions that it answers."""

import sys
from collections.abc import Callable
from typing import Generic, Self, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from pyrobcnn import checks
from pyrobcnn.data.tables.typed import Frame
from pyrobcnn.estimators.shares import like_inputs
from pyrobcnn.estimators.summary import HeldOutScores, held_out_scores
from pyrobcnn.estimators.tables.task import Seed, Trained, Trial, draw_seed
from pyrobcnn.likelihoods.class_prediction import ClassPrediction
from pyrobcnn.likelihoods.prediction import Prediction
from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction
from pyrobcnn.messages import rows_notice
from pyrobcnn.prediction.explanation import Explainer
from pyrobcnn.prediction.inputs import Loadable, label_codes
from pyrobcnn.prediction.predictor import AnyPrediction
from pyrobcnn.prediction.raw import Raw
from pyrobcnn.storage.atomic import PathLike

Predicted = TypeVar("Predicted", ClassPrediction, RegressionPrediction)


class Estimator(BaseEstimator, Generic[Predicted]):
    """A scikit-learn estimator around a posterior, which `fit` leaves in `posterior_`."""

    epochs: int | None
    num_samples: int | None
    random_state: Seed
    verbose: bool
    _held_out: Trial | tuple[Prediction, Tensor] | Callable[[], Trial] | None

    def predict_distribution(self, X: Raw) -> Predicted:
        """The whole predictive distribution, which the scores and plots take.

        Args:
            X: N rows or images, of the kind that `fit` takes.

        Returns:
            A `RegressionPrediction`, whose `mean` is [N, D], or a `ClassPrediction`, whose `probs` is [N, C].
        """
        check_is_fitted(self)
        x = self._inputs(X)
        prediction = self.posterior_.predict(
            x, self.num_samples, seed=self.seed_, joint=True, progress=self.verbose
        )
        return cast(Predicted, prediction)

    def log_likelihood(self, X: Raw, y: ArrayLike) -> float:
        """Score the predictive distribution. Higher is better.

        Args:
            X: N rows or images, of the kind that `fit` takes.
            y: Their targets or labels.

        Returns:
            The mean over rows of the log probability, or of the log density in the units of y.
        """
        return self.predict_distribution(X).log_prob(self._targets(y)).mean().item()

    def explain(self, X: Raw, background: Raw | None = None) -> Frame | NDArray:
        """Each raw column's share in each row's prediction. It is for tables, and not for series or images.

        Args:
            X: N rows, of the kind that `fit` takes.
            background: Rows to measure the shares from. By default they imitate the training rows.

        Returns:
            A frame like X, or else an array, with a last column "base". Each row adds up to its prediction,
            in the units of y. For a classifier that is the probability of `classes_[1]` or, with more than
            two classes, that of the row's likeliest.
        """
        check_is_fitted(self)
        explainer = Explainer(self.posterior_, None if background is None else self._inputs(background))
        explanation = explainer.explain(self._inputs(X), self.predict_distribution(X), progress=self.verbose)
        return like_inputs(explanation, X, getattr(self, "_columns", []))

    def conformalize(self, X: Raw, y: ArrayLike) -> Self:
        """Score held-out rows, so that `predict_interval` and `predict_set` come with a guarantee.

        Args:
            X: Rows or images that `fit` has not seen: at least 19 for a level of 95%.
            y: Their targets or labels.

        Returns:
            This estimator.
        """
        check_is_fitted(self)
        x = self._inputs(X)
        self._check_unseen(x)
        self.posterior_.conformalize(x, self._targets(y), num_samples=self.num_samples, seed=self.seed_)
        return self

    def held_out_scores(self) -> HeldOutScores | None:
        """How the model did on the rows that `fit` held out.

        For series, the first call fits a second model, without the latest stretch of each.

        Returns:
            Its scores beside a baseline's, or None if no row was held out. The baseline ignores the inputs
            or, for series, is the seasonal naive forecast.
        """
        check_is_fitted(self)
        if callable(self._held_out):
            self._held_out = self._held_out()
        return None if self._held_out is None else held_out_scores(*self._held_out)

    def save(self, path: PathLike) -> None:
        """Write the posterior with its preprocessing, for `pyrobcnn.load` and `pyrobcnn predict`.

        Args:
            path: The safetensors file to write, atomically.
        """
        check_is_fitted(self)
        self.posterior_.default_draws = (self.num_samples, self.seed_)
        self.posterior_.save(path)
        if self.verbose and self.posterior_.holds_rows:
            print(rows_notice(path), file=sys.stderr)

    def __getstate__(self) -> dict[str, object]:
        """A pickle holds the model on the CPU, so that it opens on any machine."""
        state = dict(super().__getstate__())
        if "posterior_" in state and self.posterior_.device.type != "cpu":
            state["posterior_"] = self.posterior_.on_cpu()
            state["_was_on_a_gpu"] = True
        return state

    def __setstate__(self, state: dict[str, object]) -> None:
        was_on_a_gpu = state.pop("_was_on_a_gpu", False)
        super().__setstate__(state)
        if was_on_a_gpu:
            self.posterior_.to("auto")

    def _predict_only(self, X: Raw, read: Callable[[Predicted], Tensor]) -> Tensor:
        check_is_fitted(self)
        x = self._inputs(X)
        own = cast(Callable[[AnyPrediction], Tensor], read)
        return self.posterior_.predict_only(x, own, self.num_samples, seed=self.seed_, progress=self.verbose)

    def _inputs(self, X: Raw) -> NDArray | Loadable:
        raise NotImplementedError

    def _check_unseen(self, x: NDArray | Loadable) -> None:
        """Warn if these seem to be the training rows."""

    def _targets(self, y: ArrayLike) -> NDArray:
        return np.asarray(y)

    def _draw_seed(self) -> int:
        checks.optional_counts(num_samples=self.num_samples, epochs=self.epochs)
        self.seed_ = draw_seed(self.random_state)
        return self.seed_

    def _keep(self, trained: Trained) -> Self:
        self.posterior_ = trained.posterior
        self.chosen_ = trained.chosen
        self._held_out = trained.held_out
        self.posterior_.default_draws = (self.num_samples, self.seed_)
        self.selection_ = trained.scores
        self.weights_ = trained.weights
        return self


class Classifier(ClassifierMixin, Estimator[ClassPrediction]):
    """What the classifiers of tables and of images share. C counts the classes."""

    classes_: NDArray

    def predict_proba(self, X: Raw) -> NDArray:
        """The predictive probability of each class.

        Args:
            X: N rows or images, of the kind that `fit` takes.

        Returns:
            The probabilities, [N, C], in the order of `classes_`.
        """
        return self._predict_only(X, lambda prediction: prediction.probs).numpy()

    def predict(self, X: Raw) -> NDArray:
        """The likeliest class of each row.

        Args:
            X: N rows or images, of the kind that `fit` takes.

        Returns:
            The labels, [N], taken from `classes_`.
        """
        labels = self._predict_only(X, lambda prediction: prediction.labels).numpy()
        return self.classes_[labels]

    def predict_set(self, X: Raw, level: float = 0.95) -> NDArray:
        """After `conformalize`: a set of classes that holds each row's label with probability `level`.

        Args:
            X: N rows or images, of the kind that `fit` takes.
            level: That probability, on average over rows.

        Returns:
            A mask, [N, C], over `classes_`. A row's set may be empty.
        """
        check_is_fitted(self)
        return self.posterior_.predict_set(self._inputs(X), level).numpy()

    def _targets(self, y: ArrayLike) -> NDArray:
        return label_codes(y, self.classes_)
