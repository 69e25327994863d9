"""Several scores from one set of draws, since the draws are what costs time."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from pyrobcnn import Posterior

COUNTS = (1, 2, 5, 10, 20, 50, 100)


def probabilities(posterior: Posterior, prediction: Any, temperature: float = 1.0) -> Tensor:
    """Each draw's class probabilities, [T, N, D]. The prediction must hold its samples."""
    return (posterior.model.likelihood.logits(prediction.samples) / temperature).softmax(-1)


def averaged(prediction: Any, probs: Tensor) -> Any:
    """`prediction` with the mean of `probs` in place of its own, for the scores of probabilities."""
    return replace(prediction, probs=probs.mean(0))


def error_by_draws(probs: Tensor, y: Tensor) -> dict[int, float]:
    """The error at each T, averaged over the separate groups of T draws."""
    errors = {}
    for count in (count for count in COUNTS if count <= len(probs)):
        groups = probs[: len(probs) // count * count].unflatten(0, (-1, count))
        errors[count] = (groups.mean(1).argmax(-1) != y).double().mean().item()
    return errors
