"""What the estimators share: a trained posterior, and the questions that it answers."""

import sys
from typing import Generic, Self, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from pyrobcnn import checks
from pyrobcnn.estimators.summary import HeldOutScores, held_out_scores
from pyrobcnn.estimators.tables.task import Trained
from pyrobcnn.likelihoods.class_prediction import ClassPrediction
from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction
from pyrobcnn.messages import rows_notice
from pyrobcnn.prediction.inputs import Loadable, label_codes
from pyrobcnn.prediction.raw import Raw
from pyrobcnn.storage.atomic import PathLike

Seed = int | np.random.RandomState | None
Predicted = TypeVar("Predicted", ClassPrediction, RegressionPrediction)


class Estimator(BaseEstimator, Generic[Predicted]):
    epochs: int | None
    num_samples: int
    random_state: Seed
    verbose: bool

    def predict_distribution(self, X: Raw) -> Predicted:
        """The whole prediction, as `Posterior.predict` gives it, for the scores and plots."""
        check_is_fitted(self)
        options = {"joint": True, "progress": self.verbose}
        return cast(
            Predicted, self.posterior_.predict(self._inputs(X), self.num_samples, seed=self.seed_, **options)
        )

    def log_likelihood(self, X: Raw, y: ArrayLike) -> float:
        """The mean log predictive probability or density, in the units of y."""
        return self.predict_distribution(X).log_prob(self._targets(y)).mean().item()

    def conformalize(self, X: Raw, y: ArrayLike) -> Self:
        """Score rows that `fit` has not seen, so that intervals and sets of labels come with a guarantee."""
        check_is_fitted(self)
        x = self._inputs(X)
        self._check_unseen(x)
        self.posterior_.conformalize(x, self._targets(y), num_samples=self.num_samples, seed=self.seed_)
        return self

    def held_out_scores(self) -> HeldOutScores | None:
        """On the rows that `fit` held out, if it held out any, beside a baseline that ignores the inputs."""
        check_is_fitted(self)
        return None if self._held_out is None else held_out_scores(*self._held_out)

    def save(self, path: PathLike) -> None:
        """Write the posterior with its preprocessing, for `pyrobcnn.load` and `pyrobcnn predict`."""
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

    def _inputs(self, X: Raw) -> NDArray | Loadable:
        raise NotImplementedError

    def _check_unseen(self, x: NDArray | Loadable) -> None:
        """Warn if these seem to be the training rows."""

    def _targets(self, y: ArrayLike) -> NDArray:
        return np.asarray(y)

    def _draw_seed(self) -> int:
        checks.count("num_samples", self.num_samples)
        checks.optional_counts(epochs=self.epochs)
        self.seed_ = int(check_random_state(self.random_state).randint(2**31 - 1))
        return self.seed_

    def _keep(self, trained: Trained) -> Self:
        self.posterior_, self.chosen_, self._held_out = trained.posterior, trained.chosen, trained.held_out
        self.posterior_.default_draws = (self.num_samples, self.seed_)
        self.selection_, self.weights_ = trained.scores, trained.weights
        return self


class Classifier(ClassifierMixin, Estimator[ClassPrediction]):
    classes_: NDArray

    def predict_proba(self, X: Raw) -> NDArray:
        return self.predict_distribution(X).probs.numpy()

    def predict(self, X: Raw) -> NDArray:
        labels = self.predict_distribution(X).labels.numpy()
        return self.classes_[labels]

    def predict_set(self, X: Raw, level: float = 0.95) -> NDArray:
        """After `conformalize`: a mask over `classes_` for each row, which holds its label that often."""
        check_is_fitted(self)
        return self.posterior_.predict_set(self._inputs(X), level).numpy()

    def _targets(self, y: ArrayLike) -> NDArray:
        return label_codes(y, self.classes_)
