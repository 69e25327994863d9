"""Scores of a prediction against the true targets. Each is a mean over rows, or over labelled pixels."""

from collections.abc import Callable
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
    share_kept: Tensor
    error: Tensor


class Terms(NamedTuple):
    """What a score is made of, so that it can be resampled without being worked out again."""

    values: Tensor  # [M, ...]
    combine: Callable[[Tensor], Tensor] = torch.mean

    def score(self, chosen: Tensor | slice = slice(None)) -> float:
        return float(self.combine(self.values[chosen].detach().double()))


def summary(prediction: Prediction, y: Array) -> dict[str, float]:
    """Every single-number score that suits the prediction."""
    return {name: terms.score() for name, terms in summary_terms(prediction, y).items()}


def summary_terms(prediction: Prediction, y: Array) -> dict[str, Terms]:
    return {name: _TERMS[name](prediction, y) for name in prediction.score_names}


def log_likelihood(prediction: Prediction, y: Array) -> float:
    """The log predictive density or probability, in nats. Higher is better."""
    return _TERMS["log_likelihood"](prediction, y).score()


def nll(prediction: Prediction, y: Array) -> float:
    return -log_likelihood(prediction, y)


def error(prediction: ClassPrediction, y: Array) -> float:
    """The share of wrong labels, from 0 to 1."""
    return _error(prediction, y).score()


def mean_iou(prediction: ClassPrediction, y: Array) -> float:
    """Each class's intersection over union across all labelled pixels, averaged over the classes in `y`."""
    probs, labels = prediction.labelled(y)
    if not len(labels):
        raise ValueError("No pixel of y has a label, so there is nothing to score. Check ignore_index.")
    guesses, count = probs.argmax(1), probs.shape[1]
    both, guessed, true = (v.bincount(minlength=count) for v in (labels[guesses == labels], guesses, labels))
    return float((both.double() / (guessed + true - both))[true > 0].mean())


def brier(prediction: ClassPrediction, y: Array) -> float:
    """The squared distance from the one-hot label, summed over classes, from 0 to 2."""
    return _brier(prediction, y).score()


def calibration_error(prediction: ClassPrediction, y: Array, *, bins: int = 15) -> float:
    """The expected calibration error: the gap between confidence and accuracy, in bins of equal width."""
    return _calibration_error(prediction, y, checks.count("bins", bins)).score()


def rmse(prediction: RegressionPrediction, y: Array) -> float:
    return _error(prediction, y).score()


def crps(prediction: RegressionPrediction, y: Array) -> float:
    """The continuous ranked probability score, in the units of y. Lower is better."""
    return Terms(prediction.crps(y)).score()


def coverage(prediction: RegressionPrediction, y: Array, *, level: float = 0.95) -> float:
    """The share of targets inside the central interval."""
    return Terms(prediction.covers(y, level)).score()


def reliability(prediction: Prediction, y: Array, *, bins: int = 15) -> Reliability:
    """Accuracy against confidence in each occupied bin, or coverage against an interval's level."""
    return prediction.reliability(y, checks.count("bins", bins))


def error_by_share_kept(prediction: Prediction, y: Array, *, uncertainty: Array | None = None) -> KeptCurve:
    """The error rate, or the RMSE, on the most certain 1, 2, … N rows.

    `uncertainty` ranks the rows. By default it is 1 − confidence, or the standard deviation.
    """
    losses, ranking, counted = (values.detach().cpu() for values in prediction.errors(y))
    if uncertainty is not None:
        ranking = as_tensor("uncertainty", uncertainty).cpu().reshape(counted.shape)[counted]
    kept = torch.arange(1, len(losses) + 1, dtype=torch.float64)
    return KeptCurve(
        kept / len(kept), prediction.error_from(losses[ranking.argsort(stable=True)].cumsum(0) / kept)
    )


def auroc(familiar: Array, unfamiliar: Array) -> float:
    """The chance that an unfamiliar input is more uncertain, say by `entropy`, than a familiar one."""
    known = as_tensor("familiar", familiar).flatten().cpu()
    unknown = as_tensor("unfamiliar", unfamiliar).flatten().cpu()
    return float(roc_auc_score([0] * len(known) + [1] * len(unknown), torch.cat([known, unknown])))


def _error(prediction: Prediction, y: Array) -> Terms:
    return Terms(prediction.errors(y).loss, lambda losses: prediction.error_from(losses.mean()))


def _brier(prediction: ClassPrediction, y: Array) -> Terms:
    probs, labels = prediction.labelled(y)
    return Terms(probs.square().sum(1) - 2 * probs.gather(1, labels[:, None])[:, 0] + 1)


def _calibration_error(prediction: ClassPrediction, y: Array, bins: int = 15) -> Terms:
    def total_gap(values: Tensor) -> Tensor:
        confidence, gaps = values.cpu().unbind(1)
        return confidence_bins(confidence, bins).bincount(gaps).abs().sum() / len(values)

    wrong, doubt, _ = prediction.errors(y)
    return Terms(torch.stack([-doubt.double(), 1 - wrong + doubt], 1), total_gap)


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
