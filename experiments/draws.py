"""Several scores from one set of draws, since the draws are what costs time."""

from torch import Tensor

from pyrobcnn import Posterior
from pyrobcnn.evaluation import scores

COUNTS = (1, 2, 5, 10, 20, 50, 100)


def error_by_draws(posterior: Posterior, samples: Tensor, y: Tensor) -> dict[int, float]:
    """The error at each T, averaged over the separate groups of T draws."""
    errors = {}
    for count in (count for count in COUNTS if count <= len(samples)):
        groups = samples[: len(samples) // count * count].split(count)
        errors[count] = sum(scores.error(posterior.model.likelihood.predict(g), y) for g in groups) / len(
            groups
        )
    return errors
