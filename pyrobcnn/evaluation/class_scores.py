"""Scores of each class against the rest, which show a rare class that the error rate hides.

N counts the rows, and C the classes.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from sklearn.metrics import average_precision_score
from torch import Tensor

from pyrobcnn import checks
from pyrobcnn.evaluation.scores import auroc
from pyrobcnn.likelihoods.class_prediction import ClassPrediction
from pyrobcnn.likelihoods.prediction import Reliability
from pyrobcnn.rows import Array

__all__ = ["by_class", "class_reliability"]


class ClassScores(NamedTuple):
    """How well one class is recognised. A score is None if the rows cannot give it.

    Attributes:
        rows: How many rows belong to the class.
        recall: The share of those for which it is the likeliest class.
        auc: The chance that one of them has a higher probability of the class than a row of another has.
        average_precision: The area under the curve of precision against recall. Guessing gives the class's
            share of the rows.
    """

    rows: int
    recall: float | None
    auc: float | None
    average_precision: float | None


def by_class(prediction: ClassPrediction, y: Array) -> list[ClassScores]:
    """Score each class against all the others.

    Args:
        prediction: The class probabilities of N rows.
        y: The true classes, [N], as positions in `probs`.

    Returns:
        The `rows`, `recall`, `auc` and `average_precision` of each class, in the order of `probs`.
    """
    probs, labels = (values.detach().cpu() for values in prediction.labelled(y))
    guesses = probs.argmax(1)
    results = []
    for code, of_class in enumerate(probs.T):
        is_own = labels == code
        count = int(is_own.sum())
        recall = float((guesses[is_own] == code).double().mean()) if count else None
        if count in (0, len(labels)):
            results.append(ClassScores(count, recall, None, None))
            continue
        auc = auroc(of_class[~is_own], of_class[is_own])
        average_precision = float(average_precision_score(is_own, of_class))
        results.append(ClassScores(count, recall, auc, average_precision))
    return results


def rarest(classes: Sequence[ClassScores]) -> int:
    """The position of the class that has the fewest rows, but some. Of equals it is the last."""
    present = [code for code, own in enumerate(classes) if own.rows]
    return min(reversed(present), key=lambda code: classes[code].rows)


def ranking_scores(classes: Sequence[ClassScores], rare: int | None = None) -> dict[str, float]:
    """One "auc" and one "average_precision": the rarer class's of two, and the mean over more.

    Args:
        classes: The result of `by_class`.
        rare: Which of two classes counts as the rarer. By default it is that in these rows.

    Returns:
        The scores by name, or none if all the rows are of one class.
    """
    if len(classes) == 2:
        classes = [classes[rarest(classes) if rare is None else rare]]
    aucs = [own.auc for own in classes if own.auc is not None]
    precisions = [own.average_precision for own in classes if own.average_precision is not None]
    return {"auc": fmean(aucs), "average_precision": fmean(precisions)} if aucs else {}


def against_rest(prediction: ClassPrediction, y: Array, position: int) -> tuple[Tensor, Tensor]:
    """Each row's probability of the class at that position, [N], and whether it is of that class, [N]."""
    probs, labels = (values.detach().cpu() for values in prediction.labelled(y))
    if not 0 <= position < probs.shape[1]:
        raise ValueError(f"position must be a class's, from 0 to {probs.shape[1] - 1}, but is {position}.")
    return probs[:, position].double().contiguous(), labels == position


def class_reliability(prediction: ClassPrediction, y: Array, position: int, *, bins: int = 8) -> Reliability:
    """How often one class occurs, against the probability that it was given.

    Bins of equal width, or of equally many rows, would spend all but one point on the rows where a rare class
    is unlikely. So each bin expects about the same number of the class's rows.

    Args:
        prediction: The class probabilities of N rows.
        y: The true classes, [N], as positions in `probs`.
        position: The class's position in `probs`.
        bins: The most points.

    Returns:
        For each point, what was `claimed`, what was `observed`, and the `share` of rows behind it.
    """
    checks.count("bins", bins)
    probs, is_own = against_rest(prediction, y, position)
    ordered = probs.sort().values
    expected = ordered.cumsum(0)
    edges = ordered[torch.searchsorted(expected, expected[-1] * torch.arange(1, bins) / bins)]
    _, index, counts = torch.bucketize(probs, edges).unique(return_inverse=True, return_counts=True)
    claimed = index.bincount(probs) / counts
    observed = index.bincount(is_own.double()) / counts
    return Reliability(claimed, observed, counts.double() / len(probs))
