"""Rows that say only in which range f plus its noise lies, as a count of 0 does.

Each gets a Gaussian observation to stand for it, which gives f the same mean and variance as the range does.
`rows.y` holds the lower ends of the ranges and `upper` the upper ends, each [N, L, 1, B].
"""

import math

import torch
from torch import Tensor
from torch.special import log_ndtr

from pyrobcnn.models.series.kalman import Dynamics, Filter, Observations, smoothed

_SWEEPS = 4
_DAMPING = 0.6  # the share of each update that is taken


def filtered(dynamics: Dynamics, rows: Observations, upper: Tensor) -> tuple[Observations, Tensor]:
    """Assumed density filtering, in which each row's stand-in is chosen given the rows before it.

    Returns:
        The Gaussian observations, and the log probability of all the ranges, [L, B].
    """
    kalman = Filter(dynamics, rows)
    found = []
    for step, low, high, noise in zip(kalman.steps(), rows.y, upper, rows.noise, strict=True):
        y, own_noise, log_mass = _stand_in(step.mean[:, 0], step.variance, noise, low[:, 0], high[:, 0])
        kalman.update(step, y[:, None], own_noise)
        found.append((y[:, None], own_noise, log_mass))
    y, noise, log_masses = map(torch.stack, zip(*found, strict=True))
    return rows._replace(y=y, noise=noise), log_masses.sum(0)


def propagated(dynamics: Dynamics, rows: Observations, upper: Tensor) -> Observations:
    """Expectation propagation, in which each row's stand-in is chosen given all the others.

    Filtering alone forgets a zero that was no surprise when it came, so one later count undoes many zeros.
    """
    sites, _ = filtered(dynamics, rows, upper)
    for _ in range(_SWEEPS):
        mean, variance = (values[:, :, 0] for values in smoothed(dynamics, sites)[:2])
        variance = variance.clamp_min(1e-12)
        precision = 1 / sites.noise
        weighted = precision * sites.y[:, :, 0]
        cavity_variance = 1 / (1 / variance - precision).clamp_min(1e-6)
        cavity_mean = cavity_variance * (mean / variance - weighted)

        y, noise, _ = _stand_in(cavity_mean, cavity_variance, rows.noise, rows.y[:, :, 0], upper[:, :, 0])
        precision = torch.lerp(precision, 1 / noise, _DAMPING)
        weighted = torch.lerp(weighted, y / noise, _DAMPING)
        sites = sites._replace(y=(weighted / precision.clamp_min(1e-300))[:, :, None], noise=1 / precision)
    return sites


def _stand_in(
    mean: Tensor, variance: Tensor, noise: Tensor, lower: Tensor, upper: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For f of that mean and variance: the Gaussian observation, its noise, and the range's log mass."""
    is_seen = noise.isfinite()
    total = variance + noise.nan_to_num(posinf=1)
    std = total.sqrt()
    log_mass, shift, lost = _truncated((lower - mean) / std, (upper - mean) / std)
    own_noise = torch.where(is_seen, (total / lost - variance).maximum(noise), noise)
    return mean + std * shift / lost, own_noise, log_mass * is_seen


def _truncated(lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of a standard normal within a range: its log mass, its mean, and 1 − its variance."""
    sign = 1 - 2 * (lower + upper > 0)  # the cdf is precise only on the left
    ends = torch.stack([lower, upper]) * sign
    a = ends.amin(0).clamp_min(-1e4)
    b = ends.amax(0).clamp_min(-1e3).maximum(a + 1e-5)
    below_b = log_ndtr(b)
    log_mass = below_b + torch.log(-torch.expm1(log_ndtr(a) - below_b))
    log_normaliser = log_mass + math.log(2 * math.pi) / 2
    at_a = torch.exp(-(a**2) / 2 - log_normaliser)
    at_b = torch.exp(-(b**2) / 2 - log_normaliser)
    mean = at_a - at_b
    lost = mean**2 + b * at_b - a * at_a
    return log_mass, sign * mean, lost.clamp(1e-12, 1)
