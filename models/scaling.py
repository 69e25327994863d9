"""Standardising columns."""

import torch
from torch import Tensor


def mean_and_scale(values: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The weighted mean and standard deviation of each column of [N, Q]. A constant one has scale 1."""
    if weights is None:
        mean = values.mean(0)
        spread = values.std(0, correction=0)
    else:
        shares = weights.to(values) / weights.sum()
        mean = shares @ values
        spread = (shares @ (values - mean).square()).sqrt()
    return mean, torch.where(spread > 1e-12 * mean.abs(), spread, 1)
