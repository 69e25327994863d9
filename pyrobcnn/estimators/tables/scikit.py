"""Every model and guide as a scikit-learn estimator."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from sklearn.base import RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from pyrobcnn import checks
from pyrobcnn.data.tables.typed import Frame
from pyrobcnn.estimators.base import Classifier
from pyrobcnn.estimators.methods import CLASSIFIER_METHODS, LIKELIHOODS, REGRESSOR_METHODS
from pyrobcnn.estimators.tables.estimator import TableEstimator
from pyrobcnn.estimators.tables.frames import like_template, template_of
from pyrobcnn.estimators.tables.task import Seed
from pyrobcnn.likelihoods.class_prediction import ClassPrediction
from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction
from pyrobcnn.models.gp.kernels import Kernel
from pyrobcnn.prediction.future import future
from pyrobcnn.prediction.raw import Raw


class BayesianRegressor(RegressorMixin, TableEstimator[RegressionPrediction]):
    """Regression with error bars, in the units of y. X is an array, or a raw pandas or Polars DataFrame.

    Args:
        method: "auto"; a network's guide: "bernoulli", "concrete", "meanfield" or "point"; or a GP:
            "exact", "sgpr", "svgp", "vssgp", "fvssgp", "ssgp" or "rff"; or "series", the model of trend and
            season that "auto" takes for dates.
        likelihood: Of "auto" or a network: "gaussian", "student_t", "heteroscedastic", "mixture", "poisson"
            or "negative_binomial". By default "auto" fits one to the targets, and a network takes "gaussian".
        group: The column or columns that name an entity with several rows: a customer, or one of many
            series. Its rows are held out together. By default they are found.
        time: The column of the rows' time, in dates or numbers. The model is then tested on the latest rows,
            and widens for later ones. The default is a column of dates.
        num_features: K, a sparse GP's number of features or inducing points.
        kernel: A GP's kernel, by name or from GPyTorch. The default is "matern52", or for spectral GPs
            "squared_exponential".
        widths: A network's hidden layers.
        drop_prob: A network's drop probability, or where "concrete" starts it.
        noise: "input" is `likelihood="heteroscedastic"`, for a network's method.
        epochs: Passes over the data. The default depends on the method and the number of rows.
        num_samples: The draws in a network's prediction. The default is 100, or under "auto" 15.
        random_state: Repeats the fit.
        device: "auto" takes a GPU if there is one.
        verbose: Show progress and the choice of "auto" on standard error.

    Attributes:
        method_: The method used.
        chosen_: What was trained, in words.
        selection_: Under "auto", each candidate's held-out log-likelihood.
        weights_: Under "auto", the share of each candidate that was kept.
        posterior_: The trained `Posterior` or `Ensemble`, which works in the user's units too.
    """

    def __init__(
        self,
        method: str = "auto",
        *,
        likelihood: str = "auto",
        group: str | Sequence[str] | None = None,
        time: str | None = None,
        num_features: int | None = None,
        kernel: str | Kernel | None = None,
        widths: Sequence[int] | None = None,
        drop_prob: float | None = None,
        noise: str = "constant",
        epochs: int | None = None,
        num_samples: int | None = None,
        random_state: Seed = None,
        device: str = "auto",
        verbose: bool = True,
    ) -> None:
        self.method = method
        self.likelihood = likelihood
        self.group = group
        self.time = time
        self.num_features = num_features
        self.kernel = kernel
        self.widths = widths
        self.drop_prob = drop_prob
        self.noise = noise
        self.epochs = epochs
        self.num_samples = num_samples
        self.random_state = random_state
        self.device = device
        self.verbose = verbose

    def fit(self, X: Raw, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Learn the preprocessing, and train the model that `method` names or chooses.

        Args:
            X: N rows, as an array [N, Q] or a raw DataFrame. A frame's text, dates and empty cells need no
                encoding. Every column is an input, so drop a row number, but keep an id that repeats.
            y: The targets, [N] or [N, D]. None may be empty.
            sample_weight: How many times each row counts, [N].

        Returns:
            This estimator.

        Example:
            >>> regressor = BayesianRegressor().fit(houses.drop(columns="price"), houses["price"])
            >>> lower, upper = regressor.predict_interval(new_houses, 0.9)
        """
        checks.choice("method", self.method, REGRESSOR_METHODS)
        likelihood = checks.choice("likelihood", self.likelihood, LIKELIHOODS)
        noise = checks.choice("noise", self.noise, ("constant", "input"))
        if noise == "input" and self.method != "auto" and likelihood == "auto":
            likelihood = "heteroscedastic"
        self._check_targets(y)
        targets = validate_data(self, y=y, multi_output=True, y_numeric=True).astype(np.float64)
        self._target_shape = targets.shape[1:]
        task = self._task(X, targets, sample_weight, y)
        self._train(replace(task, likelihood=likelihood, num_features=self.num_features, kernel=self.kernel))
        self._template = template_of(X, task, self.posterior_)
        return self

    def future(self, horizon: int) -> Frame | NDArray:
        """The rows to forecast: the periods that follow each series' last one.

        It raises a ValueError if the model has other inputs than time, since it cannot know their values.

        Args:
            horizon: H, the number of periods.

        Returns:
            H rows for each series in turn, as a frame or an array like the X of `fit`.

        Example:
            >>> next_year = regressor.future(12)
            >>> lower, upper = regressor.predict_interval(next_year)
        """
        check_is_fitted(self)
        rows = future(self.posterior_, horizon)
        return rows.x if self._template is None else like_template(self._template, rows)

    def predict(self, X: Raw, return_std: bool = False) -> NDArray | tuple[NDArray, NDArray]:
        """The predictive mean of each row's targets.

        Args:
            X: N rows, with the columns that `fit` was given.
            return_std: Also give the standard deviation of a new observation, which includes the noise.

        Returns:
            The means, [N] or [N, D] as y was. With `return_std`, the means and the standard deviations.
        """
        both = self._predict_only(X, lambda prediction: torch.stack([prediction.mean, prediction.std], 1))
        mean, std = map(self._like_y, both.unbind(1))
        return (mean, std) if return_std else mean

    def predict_interval(self, X: Raw, level: float = 0.95) -> tuple[NDArray, NDArray]:
        """The central interval for each row's new target.

        After `conformalize`, it holds new targets at least that often, whether or not the model is right.

        Args:
            X: N rows, with the columns that `fit` was given.
            level: The probability that the interval holds.

        Returns:
            The lower and the upper ends, each [N] or [N, D] as y was.
        """
        check_is_fitted(self)
        if self.posterior_.conformal is None:
            ends = self._predict_only(X, lambda prediction: torch.stack(prediction.interval(level), 1))
            lower, upper = ends.unbind(1)
        else:
            lower, upper = self.posterior_.predict_interval(self._inputs(X), level)
        return self._like_y(lower), self._like_y(upper)

    def predict_quantiles(self, X: Raw, levels: ArrayLike) -> NDArray:
        """Quantiles of each row's predictive distribution. `conformalize` does not change them.

        Args:
            X: N rows, with the columns that `fit` was given.
            levels: L probabilities, each between 0 and 1.

        Returns:
            The quantiles, [N, L], or [N, D, L] if y was [N, D].
        """
        wanted = np.ravel(levels).tolist()
        quantiles = self._predict_only(
            X, lambda prediction: torch.stack([*map(prediction.quantile, wanted)], -1)
        )
        return quantiles.numpy().reshape(-1, *self._target_shape, len(wanted))

    def _like_y(self, values: torch.Tensor) -> NDArray:
        return values.contiguous().numpy().reshape(-1, *self._target_shape)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class BayesianClassifier(Classifier, TableEstimator[ClassPrediction]):
    """Classification with calibrated probabilities.

    `method` is "auto", "bernoulli", "concrete", "meanfield" or "point". The other arguments and the
    attributes are `BayesianRegressor`'s.
    """

    def __init__(
        self,
        method: str = "auto",
        *,
        group: str | Sequence[str] | None = None,
        time: str | None = None,
        widths: Sequence[int] | None = None,
        drop_prob: float | None = None,
        epochs: int | None = None,
        num_samples: int | None = None,
        random_state: Seed = None,
        device: str = "auto",
        verbose: bool = True,
    ) -> None:
        self.method = method
        self.group = group
        self.time = time
        self.widths = widths
        self.drop_prob = drop_prob
        self.epochs = epochs
        self.num_samples = num_samples
        self.random_state = random_state
        self.device = device
        self.verbose = verbose

    def fit(self, X: Raw, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Learn the preprocessing, and train and calibrate the networks.

        Args:
            X: N rows, as an array [N, Q] or a raw DataFrame. A frame's text, dates and empty cells need no
                encoding. Every column is an input, so drop a row number, but keep an id that repeats.
            y: The labels, [N], of two classes or more. None may be empty.
            sample_weight: How many times each row counts, [N].

        Returns:
            This estimator.
        """
        checks.choice("For classification, method", self.method, CLASSIFIER_METHODS)
        self._check_targets(y)
        labels = validate_data(self, y=y)
        check_classification_targets(labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        task = self._task(X, codes, sample_weight, y, self.classes_.tolist())
        present = task.y[task.row_weights > 0].unique()
        if len(present) < 2:
            raise ValueError(
                f"y holds only one class, {self.classes_[present[0]]}. A classifier needs two or more."
            )
        self._train(task)
        return self
