"""The best linear fit to an activation function of a Gaussian."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyrobcnn.passes.activations import cos_moments

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(9)


class Fit(NamedTuple):
    """The mean and variance of g(a), and its slope Cov[a, g(a)] / Var[a] = E[g′(a)], by Stein's lemma."""

    mean: Tensor
    variance: Tensor
    slope: Tensor


def of_relu(mean: Tensor, variance: Tensor) -> Fit:
    """In closed form. The slope is the probability that the unit is active."""
    std = variance.clamp_min(1e-20).sqrt_()
    z = (mean / std).clamp_(-8, 8).mul_(-math.sqrt(0.5))
    active = torch.special.erfc(z).mul_(0.5)
    density = z.square().neg_().exp_()
    first = (mean * active).addcmul_(std, density, value=1 / math.sqrt(2 * math.pi))
    return Fit(first, (mean - first).mul_(first).addcmul_(variance, active), active)


def of_cos(mean: Tensor, variance: Tensor) -> Fit:
    """In closed form."""
    return Fit(*cos_moments(mean, variance), -mean.sin() * (-variance / 2).exp())


def of_smooth(function: Callable[[Tensor], Tensor], mean: Tensor, variance: Tensor) -> Fit:
    """By Gauss–Hermite quadrature, of g(a) − g(E[a]) so that a small variance is not lost to rounding."""
    std = variance.clamp_min(1e-20).sqrt()
    centre = function(mean)
    first = torch.zeros_like(mean)
    second = torch.zeros_like(mean)
    tilt = torch.zeros_like(mean)
    for node, weight in zip(_NODES.tolist(), (_WEIGHTS / _WEIGHTS.sum()).tolist(), strict=True):
        if node:
            rise = function(torch.add(mean, std, alpha=node)) - centre
            first.add_(rise, alpha=weight)
            second.addcmul_(rise, rise, value=weight)
            tilt.add_(rise, alpha=weight * node)
    return Fit(centre + first, second - first * first, tilt / std)
