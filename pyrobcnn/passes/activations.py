"""The mean and variance of σ(a) for a Gaussian pre-activation a."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

ACTIVATIONS = {"cos": torch.cos, "relu": torch.relu, "tanh": torch.tanh}


def cos_moments(mean: Tensor, variance: Tensor, half_width: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """With `half_width`, one for each column, a also holds a phase that is uniform on ± that."""
    # Below e⁻¹⁵ a feature is gone, and its fourth power would be a slow subnormal number.
    decay = (-0.5 * variance.clamp(0, 30)).exp()
    wave = decay * mean.cos()
    decay2 = decay * decay
    if half_width is None:
        return wave, (1 - decay2) * torch.addcmul(0.5 + 0.5 * decay2, wave, wave, value=-1)
    first = torch.sinc(half_width / math.pi)
    second = torch.sinc(2 * half_width / math.pi)
    return wave * first, 0.5 * (1 - decay2 * decay2 * second) + (decay2 * second - first**2) * wave * wave


def relu_moments(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """In closed form, through the probability that the unit is active."""
    std = variance.clamp_min(1e-20).sqrt()
    z = (mean / std).clamp(-8, 8)
    active = torch.special.ndtr(z)
    density = torch.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
    first = mean * active + std * density
    return first, mean * first + variance * active - first * first


def tanh_moments(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Good to 1e-4 up to unit variance, and to 0.01 up to four."""
    return smooth_moments(torch.tanh, mean, variance, 20)


def smooth_moments(
    function: Callable[[Tensor], Tensor], mean: Tensor, variance: Tensor, num_nodes: int
) -> tuple[Tensor, Tensor]:
    """By Gauss–Hermite quadrature."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(num_nodes)
    std = variance.clamp_min(1e-20).sqrt()
    first = torch.zeros_like(mean)
    second = torch.zeros_like(mean)
    for node, weight in zip(nodes.tolist(), (weights / weights.sum()).tolist(), strict=True):
        value = function(torch.add(mean, std, alpha=node))
        first = first.add(value, alpha=weight)
        second = second.addcmul(value, value, value=weight)
    return first, second - first * first
