"""Standardising columns."""

import torch
from torch import Tensor


def mean_and_scale(values: Tensor) -> tuple[Tensor, Tensor]:
    """Of each column of [N, Q]. A constant column gets a scale of 1."""
    mean, spread = values.mean(0), values.std(0, correction=0)
    return mean, torch.where(spread > 1e-12 * mean.abs(), spread, 1)
