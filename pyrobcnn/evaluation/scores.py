"""Scores of a prediction against the true targets. Each is a mean over rows, or over labelled pixels.

N counts the rows, and D a row's targets.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from pyrobcnn import checks
from pyrobcnn.likelihoods.class_prediction import ClassPrediction, confidence_bins
from pyrobcnn.likelihoods.prediction import Prediction, Reliability
from pyrobcnn.likelihoods.regression_prediction import RegressionPrediction
from pyrobcnn.rows import Array, as_tensor

__all__ = [
    "auroc",
    "brier",
    "calibration_error",
    "coverage",
    "crps",
    "error",
    "error_by_share_kept",
    "log_likelihood",
    "mean_iou",
    "nll",
    "reliability",
    "rmse",
    "summary",
]


class KeptCurve(NamedTuple):
    """The error on the most certain rows, [N], against the share of all rows that they are, [N]."""

    share_kept: Tensor
    error: Tensor


class Terms(NamedTuple):
    """What a score is made of, so that it can be resampled without being worked out again."""

    values: Tensor  # [M, ...]
    combine: Callable[[Tensor], Tensor] = torch.mean

    def score(self, chosen: Tensor | slice = slice(None)) -> float:
        """The score of the `chosen` terms, or of all of them."""
        return float(self.combine(self.values[chosen].detach().double()))


def summary(prediction: Prediction, y: Array) -> dict[str, float]:
    """Every single-number score that suits the prediction.

    Args:
        prediction: The predictive distribution of N rows.
        y: The true targets, [N] or [N, D], or the classes' positions in `probs`, [N].

    Returns:
        The scores, under the names of their functions in this module.
    """
    return combined(summary_terms(prediction, y))


def summary_terms(prediction: Prediction, y: Array) -> dict[str, Terms]:
    """The terms of each score in `summary`, by name."""
    return {name: _TERMS[name](prediction, y) for name in prediction.score_names}


def combined(terms: Mapping[str, Terms]) -> dict[str, float]:
    """Each score, from all of its terms."""
    return {name: of_score.score() for name, of_score in terms.items()}


def standard_error(values: Tensor) -> Tensor:
    """The standard error of the mean of independent `values`, [N]."""
    return values.std(correction=0) / len(values) ** 0.5


def log_likelihood(prediction: Prediction, y: Array) -> float:
    """The mean log predictive density or probability.

    Args:
        prediction: The predictive distribution of N rows.
        y: The true targets, [N] or [N, D], or the classes' positions in `probs`, [N].

    Returns:
        The score in nats. Higher is better.
    """
    return _TERMS["log_likelihood"](prediction, y).score()


def nll(prediction: Prediction, y: Array) -> float:
    """The negative of `log_likelihood`.

    Args:
        prediction: The predictive distribution of N rows.
        y: The true targets, [N] or [N, D], or the classes' positions in `probs`, [N].

    Returns:
        The score in nats. Lower is better.
    """
    return -log_likelihood(prediction, y)


def error(prediction: ClassPrediction, y: Array) -> float:
    """How often the likeliest class is wrong.

    Args:
        prediction: The class probabilities of N rows.
        y: The true classes, [N], as positions in `probs`.

    Returns:
        A share, from 0 to 1.
    """
    return _error(prediction, y).score()


def mean_iou(prediction: ClassPrediction, y: Array) -> float:
    """Each class's intersection over union across all labelled pixels, averaged over the classes in `y`.

    Args:
        prediction: The class probabilities of each pixel of N images.
        y: The true classes, [N, H, W].

    Returns:
        A score from 0 to 1. Higher is better.
    """
    probs, labels = prediction.labelled(y)
    if not len(labels):
        raise ValueError("No pixel of y has a label, so there is nothing to score. Check ignore_index.")
    num_classes = probs.shape[1]
    guesses = probs.argmax(1)
    guessed = guesses.bincount(minlength=num_classes)
    true = labels.bincount(minlength=num_classes)
    intersection = labels[guesses == labels].bincount(minlength=num_classes)
    union = guessed + true - intersection
    iou = intersection.double() / union
    return float(iou[true > 0].mean())


def brier(prediction: ClassPrediction, y: Array) -> float:
    """The squared distance of the probabilities from the one-hot label, summed over classes.

    Args:
        prediction: The class probabilities of N rows.
        y: The true classes, [N], as positions in `probs`.

    Returns:
        A score from 0 to 2. Lower is better.
    """
    return _brier(prediction, y).score()


def calibration_error(prediction: ClassPrediction, y: Array, *, bins: int = 15) -> float:
    """The expected calibration error: the mean gap between confidence and accuracy.

    Args:
        prediction: The class probabilities of N rows.
        y: The true classes, [N], as positions in `probs`.
        bins: How many bins of equal width the confidences are put in.

    Returns:
        A score from 0 to 1. Lower is better.
    """
    return _calibration_error(prediction, y, checks.count("bins", bins)).score()


def rmse(prediction: RegressionPrediction, y: Array) -> float:
    """The root mean squared error of the predictive mean.

    Args:
        prediction: The predictive distribution of N rows.
        y: The true targets, [N] or [N, D].

    Returns:
        The score in the units of y.
    """
    return _error(prediction, y).score()


def crps(prediction: RegressionPrediction, y: Array) -> float:
    """The continuous ranked probability score, which judges the whole predictive distribution.

    Args:
        prediction: The predictive distribution of N rows.
        y: The true targets, [N] or [N, D].

    Returns:
        The score in the units of y. Lower is better.
    """
    return Terms(prediction.crps(y)).score()


def coverage(prediction: RegressionPrediction, y: Array, *, level: float = 0.95) -> float:
    """How often the central interval holds the target.

    Args:
        prediction: The predictive distribution of N rows.
        y: The true targets, [N] or [N, D].
        level: The probability that the interval claims.

    Returns:
        A share, which is near `level` for a calibrated model.
    """
    return Terms(prediction.covers(y, level)).score()


def reliability(prediction: Prediction, y: Array, *, bins: int = 15) -> Reliability:
    """Accuracy against confidence in each occupied bin, or coverage against an interval's level.

    Args:
        prediction: The predictive distribution of N rows.
        y: The true targets, [N] or [N, D], or the classes' positions in `probs`, [N].
        bins: The number of bins, or of levels.

    Returns:
        For each point, what was `claimed`, what was `observed`, and the `share` of rows behind it.
    """
    return prediction.reliability(y, checks.count("bins", bins))


def error_by_share_kept(prediction: Prediction, y: Array, *, uncertainty: Array | None = None) -> KeptCurve:
    """The error rate, or the RMSE, on the most certain 1, 2, … N rows.

    Args:
        prediction: The predictive distribution of N rows.
        y: The true targets, [N] or [N, D], or the classes' positions in `probs`, [N].
        uncertainty: Ranks the rows. The default is 1 − confidence, or the standard deviation.

    Returns:
        The `share_kept` and the `error`, each [N].
    """
    losses, ranking, counted = (values.detach().cpu() for values in prediction.errors(y))
    if uncertainty is not None:
        ranking = as_tensor("uncertainty", uncertainty).cpu().reshape(counted.shape)[counted]
    kept = torch.arange(1, len(losses) + 1, dtype=torch.float64)
    mean_losses = losses[ranking.argsort(stable=True)].cumsum(0) / kept
    return KeptCurve(kept / len(kept), prediction.error_from(mean_losses))


def auroc(familiar: Array, unfamiliar: Array) -> float:
    """The area under the ROC curve for telling unfamiliar inputs from familiar ones by their uncertainty.

    Args:
        familiar: An uncertainty, such as `entropy`, for each input that is like the training data.
        unfamiliar: The same for each input that is not.

    Returns:
        The chance that an unfamiliar input is the more uncertain of a pair. Guessing gives 0.5.
    """
    known = as_tensor("familiar", familiar).flatten().cpu()
    unknown = as_tensor("unfamiliar", unfamiliar).flatten().cpu()
    is_unknown = [0] * len(known) + [1] * len(unknown)
    return float(roc_auc_score(is_unknown, torch.cat([known, unknown])))


def _error(prediction: Prediction, y: Array) -> Terms:
    return Terms(prediction.errors(y).loss, lambda losses: prediction.error_from(losses.mean()))


def _brier(prediction: ClassPrediction, y: Array) -> Terms:
    probs, labels = prediction.labelled(y)
    of_label = probs.gather(1, labels[:, None])[:, 0]
    return Terms(probs.square().sum(1) - 2 * of_label + 1)


def _calibration_error(prediction: ClassPrediction, y: Array, bins: int = 15) -> Terms:
    def total_gap(values: Tensor) -> Tensor:
        confidence, gaps = values.cpu().unbind(1)
        return confidence_bins(confidence, bins).bincount(gaps).abs().sum() / len(values)

    wrong, doubt, _ = prediction.errors(y)
    confidence = -doubt.double()
    gaps = 1 - wrong + doubt  # accuracy less confidence
    return Terms(torch.stack([confidence, gaps], 1), total_gap)


_TERMS: dict[str, Callable[..., Terms]] = {
    "error": _error,
    "nll": lambda prediction, y: Terms(-prediction.log_scores(y)),
    "brier": _brier,
    "calibration_error": _calibration_error,
    "rmse": _error,
    "log_likelihood": lambda prediction, y: Terms(prediction.log_scores(y)),
    "crps": lambda prediction, y: Terms(prediction.crps(y)),
    "coverage": lambda prediction, y: Terms(prediction.covers(y, 0.95)),
}
