"""The talk's way of training, which counts iterations of SGD, in the terms of `fit`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from pyrobcnn.models import BayesianNetwork


def with_decay(net: nn.Module, likelihood: str, decay: float, num_rows: int) -> BayesianNetwork:
    """The model whose prior is that weight decay. A masked weight gets 1 / keep_prob times as much."""
    return BayesianNetwork(net, likelihood, num_rows, prior_scale=(decay * num_rows) ** -0.5)


def epochs_of(iterations: float, batch_size: int, num_rows: int) -> int:
    return max(1, round(iterations / math.ceil(num_rows / batch_size)))


def sgd(guide: Any, rate_of: Callable[[str], float], shape: Callable[[int, int], float]) -> dict[str, Any]:
    """Options of `fit`: momentum 0.9, a rate for each weight's name, and its factor at (step, steps)."""
    groups = [{"params": [weight], "lr": rate_of(name)} for name, weight in guide.mean_weights().items()]
    return {
        "optimizer": torch.optim.SGD(groups, momentum=0.9),
        "schedule": lambda sgd, steps: torch.optim.lr_scheduler.LambdaLR(sgd, lambda t: shape(t, steps)),
    }


def adam(guide: Any, rate_of: Callable[[str], float]) -> dict[str, Any]:
    """For runs so short that SGD would not leave its first plateau. The rates keep their ratios."""
    rates = {name: rate_of(name) for name in guide.mean_weights()}
    scale = 2e-3 / max(rates.values())
    groups = [
        {"params": [weight], "lr": scale * rates[name]} for name, weight in guide.mean_weights().items()
    ]
    return {"optimizer": torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True), "schedule": "cosine"}
