"""Scores of a prediction against the true targets. Each is a mean over rows."""

import math
from typing import Any, NamedTuple

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from pyrobcnn import checks
from pyrobcnn.inference.inputs import as_tensor
from pyrobcnn.inference.prediction import ClassPrediction, Prediction, RegressionPrediction

__all__ = [
    "auroc",
    "brier",
    "calibration_error",
    "coverage",
    "crps",
    "error",
    "error_by_share_kept",
    "log_likelihood",
    "nll",
    "reliability",
    "rmse",
    "summary",
]


class Reliability(NamedTuple):
    """What was claimed and what happened, with the share of rows behind each point."""

    claimed: Tensor
    observed: Tensor
    share: Tensor


class KeptCurve(NamedTuple):
    share_kept: Tensor
    error: Tensor


def summary(prediction: Prediction, y: Any) -> dict[str, float]:
    """Every single-number score that suits the prediction."""
    scores: tuple[Any, ...] = (rmse, log_likelihood, crps, coverage)
    if isinstance(prediction, ClassPrediction):
        scores = (error, nll, brier, calibration_error)
    return {score.__name__: score(prediction, y) for score in scores}


def log_likelihood(prediction: Prediction, y: Any) -> float:
    """The log predictive density or probability, in nats. Higher is better."""
    return _mean(prediction.log_prob(y))


def nll(prediction: Prediction, y: Any) -> float:
    return -log_likelihood(prediction, y)


def error(prediction: ClassPrediction, y: Any) -> float:
    """The share of wrong labels, from 0 to 1."""
    return _mean(prediction.labels != prediction.targets(y))


def brier(prediction: ClassPrediction, y: Any) -> float:
    """The squared distance from the one-hot label, summed over classes, from 0 to 2."""
    probs = prediction.probs
    return _mean(probs.square().sum(1) - 2 * probs.gather(1, prediction.targets(y)[:, None])[:, 0] + 1)


def calibration_error(prediction: ClassPrediction, y: Any, *, bins: int = 15) -> float:
    """The expected calibration error: the gap between confidence and accuracy, in bins of equal width."""
    claimed, observed, share = reliability(prediction, y, bins=bins)
    return float((share * (claimed - observed).abs()).sum())


def rmse(prediction: RegressionPrediction, y: Any) -> float:
    return math.sqrt(_mean((prediction.mean - prediction.targets(y)).square()))


def crps(prediction: RegressionPrediction, y: Any) -> float:
    """The continuous ranked probability score, in the units of y. Lower is better."""
    z = (prediction.targets(y) - prediction.mean) / prediction.std
    density = torch.exp(-0.5 * z**2) / math.sqrt(2 * math.pi)
    return _mean(prediction.std * (z * torch.erf(z / math.sqrt(2)) + 2 * density - 1 / math.sqrt(math.pi)))


def coverage(prediction: RegressionPrediction, y: Any, *, level: float = 0.95) -> float:
    """The share of targets inside the central interval."""
    (lower, upper), y = prediction.interval(level), prediction.targets(y)
    return _mean((lower <= y) & (y <= upper))


def reliability(prediction: Prediction, y: Any, *, bins: int = 15) -> Reliability:
    """Accuracy against confidence in each occupied bin, or coverage against an interval's level."""
    checks.count("bins", bins)
    if isinstance(prediction, RegressionPrediction):
        levels = (torch.arange(bins, dtype=torch.float64) + 0.5) / bins
        covered = levels.new_tensor([coverage(prediction, y, level=level) for level in levels.tolist()])
        return Reliability(levels, covered, torch.full_like(levels, 1 / bins))
    confidence = prediction.confidence.double().cpu()
    right = (prediction.labels == prediction.targets(y)).double().cpu()
    index = ((confidence * bins).ceil().long() - 1).clamp(0, bins - 1)
    counts = index.bincount()
    claimed, observed = ((index.bincount(values) / counts)[counts > 0] for values in (confidence, right))
    return Reliability(claimed, observed, counts[counts > 0].double() / len(index))


def error_by_share_kept(prediction: Prediction, y: Any, *, uncertainty: Any = None) -> KeptCurve:
    """The error rate, or the RMSE, on the most certain 1, 2, … N rows.

    `uncertainty` ranks the rows. By default it is 1 − confidence, or the standard deviation.
    """
    if isinstance(prediction, ClassPrediction):
        losses, ranking = (prediction.labels != prediction.targets(y)).double(), -prediction.confidence
    else:
        losses = (prediction.mean - prediction.targets(y)).double().square().mean(1)
        ranking = prediction.std.square().sum(1)
    if uncertainty is not None:
        ranking = as_tensor("uncertainty", uncertainty).reshape(len(losses))
    kept = torch.arange(1, len(losses) + 1, dtype=torch.float64)
    means = losses.cpu()[ranking.cpu().argsort(stable=True)].cumsum(0) / kept
    return KeptCurve(kept / len(kept), means if isinstance(prediction, ClassPrediction) else means.sqrt())


def auroc(familiar: Any, unfamiliar: Any) -> float:
    """The chance that an unfamiliar input is more uncertain, say by `entropy`, than a familiar one."""
    known = as_tensor("familiar", familiar).flatten().cpu()
    unknown = as_tensor("unfamiliar", unfamiliar).flatten().cpu()
    return float(roc_auc_score([0] * len(known) + [1] * len(unknown), torch.cat([known, unknown])))


def _mean(values: Tensor) -> float:
    return values.double().mean().item()
