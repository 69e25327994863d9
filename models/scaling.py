"""Standardising columns."""

import torch
from torch import Tensor


def mean_and_scale(values: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Of each column of [N, Q], with a weight for each row. A constant column gets a scale of 1."""
    if weights is None:
        mean, spread = values.mean(0), values.std(0, correction=0)
    else:
        shares = weights.to(values) / weights.sum()
        mean = shares @ values
        spread = (shares @ (values - mean).square()).sqrt()
    return mean, torch.where(spread > 1e-12 * mean.abs(), spread, 1)
