"""The talk's way of training, which counts iterations of SGD, in the terms of `fit`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from experiments.harness import Experiment
from pyrobcnn import Posterior
from pyrobcnn.estimators.images.optimisers import from_scratch
from pyrobcnn.guides import PointGuide
from pyrobcnn.models import BayesianNetwork


def with_decay(net: nn.Module, likelihood: str, decay: float, num_rows: int) -> BayesianNetwork:
    """The model whose prior is that weight decay. A masked weight gets 1 / keep_prob times as much."""
    return BayesianNetwork(net, likelihood, num_rows, prior_scale=(decay * num_rows) ** -0.5)


def standard_dropout(posterior: Posterior) -> Posterior:
    """The same weights without their masks, to be calibrated on their own."""
    return Posterior(posterior.model, PointGuide(posterior.model))


def epochs_of(iterations: float, batch_size: int, num_rows: int) -> int:
    return max(1, round(iterations / math.ceil(num_rows / batch_size)))


def sgd(guide: Any, rate_of: Callable[[str], float], shape: Callable[[int, int], float]) -> dict[str, Any]:
    """Options of `fit`: momentum 0.9, a rate for each weight's name, and its factor at (step, steps)."""
    return {
        "optimizer": torch.optim.SGD(_groups(guide, rate_of), momentum=0.9),
        "schedule": lambda sgd, steps: torch.optim.lr_scheduler.LambdaLR(sgd, lambda t: shape(t, steps)),
    }


def muon(run: Experiment, guide: Any, lr: float) -> dict[str, Any]:
    """For runs so short that SGD would not leave its first plateau."""
    return {"optimizer": from_scratch(guide, lr, bfloat16=run.bfloat16), "schedule": "linear"}


def _groups(guide: Any, rate_of: Callable[[str], float]) -> list[dict[str, Any]]:
    weights = guide.mean_weights()
    return [
        {"params": [weight for name, weight in weights.items() if rate_of(name) == rate], "lr": rate}
        for rate in sorted({*map(rate_of, weights)})
    ]
