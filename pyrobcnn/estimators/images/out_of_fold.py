"""The temperature and the scores of a classifier, from others that were each trained without a fold."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyrobcnn.likelihoods.calibration import HeldOut
from pyrobcnn.likelihoods.prediction import Prediction
from pyrobcnn.prediction.blocks import held_out_curve
from pyrobcnn.prediction.posterior import Posterior

_CAUTION = 0.95  # the probability that the best temperature is no higher than the cautious one
_GRID_SIZE = 351

Scored = tuple[Prediction, Tensor] | None


class Fold(NamedTuple):
    """A posterior, with inputs and labels that it has not trained on."""

    posterior: Posterior
    x: Tensor
    y: Tensor


def calibrate(whole: Posterior, folds: Sequence[Fold], seed: int, *, cautious: bool) -> Scored:
    """Give `whole`, which trained on every image, the temperature that suits the folds.

    Args:
        whole: The posterior to calibrate.
        folds: Others that were trained in the same way.
        seed: Chooses the draws.
        cautious: Raise the temperature by as much as few images leave it in doubt. A network that knows its
            images by heart makes rare mistakes of great confidence, which a few dozen may not show.

    Returns:
        The folds' prediction at that temperature, and their labels. None if there are no folds.
    """
    if not folds:
        return None
    held_out = HeldOut.join([held_out_curve(posterior, x, y, None, seed) for posterior, x, y in folds])
    whole.calibration = _cautious_temperature(held_out) if cautious else held_out.best_factor(warn=False)
    parts: list[Prediction] = []
    for posterior, x, _ in folds:
        posterior.calibration = whole.calibration
        parts.append(posterior.predict(x, seed=seed, progress=False))
    return parts[0].join(parts), torch.cat([fold.y for fold in folds])


def _cautious_temperature(held_out: HeldOut) -> float:
    """An upper quantile of the temperature's posterior, whose mode `best_factor` gives."""
    reach, prior_scale, _ = held_out.search
    grid = torch.linspace(-reach, reach, _GRID_SIZE)
    fits = torch.tensor([float(held_out.log_probs(math.exp(point)).sum()) for point in grid.tolist()])
    below = (fits - (grid / prior_scale) ** 2 / 2).softmax(0).cumsum(0)
    return math.exp(grid[below >= _CAUTION][0])
