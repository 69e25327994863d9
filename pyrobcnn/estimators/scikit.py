"""Every model and guide as a scikit-learn estimator."""

import sys
from collections.abc import Sequence
from typing import Generic, Self, TypeVar, cast

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from pyrobcnn import checks
from pyrobcnn.estimators import auto
from pyrobcnn.estimators.methods import CLASSIFIER_METHODS, REGRESSOR_METHODS
from pyrobcnn.estimators.tabular import TableTask, train
from pyrobcnn.likelihoods.class_prediction import ClassPrediction
from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction
from pyrobcnn.rows import as_tensor

Seed = int | np.random.RandomState | None
Predicted = TypeVar("Predicted", ClassPrediction, RegressionPrediction)


class _Bayesian(BaseEstimator, Generic[Predicted]):
    """What the two estimators share."""

    method: str
    widths: Sequence[int]
    drop_prob: float | None
    epochs: int | None
    num_samples: int
    random_state: Seed
    device: str
    verbose: bool

    def predict_distribution(self, X: ArrayLike) -> Predicted:
        """The whole prediction, as `Posterior.predict` gives it, for the scores and plots."""
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, dtype=np.float64)
        prediction = self.posterior_.predict(
            X, self.num_samples, seed=self.seed_, joint=True, progress=self.verbose
        )
        return cast(Predicted, prediction)

    def _fit(
        self,
        X: NDArray,
        y: NDArray,
        num_classes: int | None,
        noise: str = "constant",
        num_features: int | None = None,
        kernel: str | None = None,
    ) -> Self:
        checks.count("num_samples", self.num_samples)
        checks.optional_counts(epochs=self.epochs)
        self.seed_ = int(check_random_state(self.random_state).randint(2**31 - 1))
        task = TableTask(
            as_tensor("X", X).clone(),
            as_tensor("y", y).clone(),
            num_classes,
            seed=self.seed_,
            device=self.device,
            progress=self.verbose,
            epochs=self.epochs,
            widths=self.widths,
            drop_prob=self.drop_prob,
            noise=noise,
            num_features=num_features,
            kernel=kernel,
        )
        self.selection_: dict[str, float] = {}
        if self.method != "auto":
            self.method_, self.posterior_ = self.method, train(self.method, task)
            return self
        self.method_, self.posterior_, self.selection_, reason = auto.choose(task)
        if self.verbose:
            print(f"auto chose {self.method_}: {reason}.", file=sys.stderr)
        return self


class BayesianRegressor(RegressorMixin, _Bayesian[RegressionPrediction]):
    """Regression with error bars, in the units of y.

    Args:
        method: "auto"; a network's guide: "bernoulli", "concrete", "meanfield" or "point"; or a GP:
            "exact", "sgpr", "svgp", "vssgp", "fvssgp", "ssgp" or "rff".
        num_features: K, a sparse GP's number of features or inducing points.
        kernel: A GP's kernel. The default is "matern52", or for spectral GPs "squared_exponential".
        widths: A network's hidden layers.
        drop_prob: A network's drop probability, or where "concrete" starts it.
        noise: A network's noise is "constant", or depends on the "input".
        epochs: Passes over the data. The default depends on the method and the number of rows.
        num_samples: The draws in a network's prediction.
        random_state: Repeats the fit.
        device: "auto" takes a GPU if there is one.
        verbose: Show progress and the choice of "auto" on standard error.

    Attributes:
        method_: The method used.
        selection_: Under "auto", each candidate's held-out log-likelihood.
        posterior_: The trained `Posterior`, which works in the user's units too.
    """

    def __init__(
        self,
        method: str = "auto",
        *,
        num_features: int | None = None,
        kernel: str | None = None,
        widths: Sequence[int] = (100, 100),
        drop_prob: float | None = None,
        noise: str = "constant",
        epochs: int | None = None,
        num_samples: int = 100,
        random_state: Seed = None,
        device: str = "auto",
        verbose: bool = True,
    ) -> None:
        self.method, self.num_features, self.kernel, self.noise = method, num_features, kernel, noise
        self.widths, self.drop_prob, self.epochs, self.num_samples = widths, drop_prob, epochs, num_samples
        self.random_state, self.device, self.verbose = random_state, device, verbose

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        checks.choice("method", self.method, REGRESSOR_METHODS)
        checks.choice("noise", self.noise, ("constant", "input"))
        if self.noise == "input" and self.method not in CLASSIFIER_METHODS:
            raise ValueError(f"A GP's noise is constant. For noise='input', use one of {CLASSIFIER_METHODS}.")
        inputs, targets = validate_data(
            self, X, y, dtype=np.float64, multi_output=True, y_numeric=True, ensure_min_samples=2
        )
        self._target_shape = targets.shape[1:]
        return self._fit(
            inputs,
            targets.astype(np.float64),
            None,
            noise=self.noise,
            num_features=self.num_features,
            kernel=self.kernel,
        )

    def predict(self, X: ArrayLike, return_std: bool = False) -> NDArray | tuple[NDArray, NDArray]:
        """The mean, and with `return_std` the standard deviation of a new observation too."""
        prediction = self.predict_distribution(X)
        mean, std = (t.numpy().reshape(-1, *self._target_shape) for t in (prediction.mean, prediction.std))
        return (mean, std) if return_std else mean

    def log_likelihood(self, X: ArrayLike, y: ArrayLike) -> float:
        """The mean log predictive density, in the units of y."""
        return self.predict_distribution(X).log_prob(y).mean().item()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class BayesianClassifier(ClassifierMixin, _Bayesian[ClassPrediction]):
    """Classification with calibrated probabilities.

    `method` is "auto", "bernoulli", "concrete", "meanfield" or "point". The other arguments and the
    attributes are `BayesianRegressor`'s.
    """

    def __init__(
        self,
        method: str = "auto",
        *,
        widths: Sequence[int] = (100, 100),
        drop_prob: float | None = None,
        epochs: int | None = None,
        num_samples: int = 100,
        random_state: Seed = None,
        device: str = "auto",
        verbose: bool = True,
    ) -> None:
        self.method, self.widths, self.drop_prob, self.epochs = method, widths, drop_prob, epochs
        self.num_samples, self.random_state, self.device, self.verbose = (
            num_samples,
            random_state,
            device,
            verbose,
        )

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        checks.choice("For classification, method", self.method, CLASSIFIER_METHODS)
        inputs, y = validate_data(self, X, y, dtype=np.float64, ensure_min_samples=2)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"y holds only one class, {self.classes_[0]}. A classifier needs two or more.")
        return self._fit(inputs, labels, len(self.classes_))

    def predict_proba(self, X: ArrayLike) -> NDArray:
        return self.predict_distribution(X).probs.numpy()

    def predict(self, X: ArrayLike) -> NDArray:
        labels = self.predict_distribution(X).labels.numpy()
        return self.classes_[labels]

    def log_likelihood(self, X: ArrayLike, y: ArrayLike) -> float:
        """The mean log predictive probability of the labels."""
        prediction, index = self.predict_distribution(X), {label: i for i, label in enumerate(self.classes_)}
        if unknown := [label for label in np.ravel(y) if label not in index]:
            raise ValueError(f"The label {unknown[0]} was not in the training data.")
        return prediction.log_prob(torch.tensor([index[label] for label in np.ravel(y)])).mean().item()
