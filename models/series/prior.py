"""The hyperparameters of a series, their prior, and the dynamics that they give.

All but the tilts and the smoothness are logarithms. The sizes are multiples of the series' own scale, and
time is in steps. A set of H hyperparameters lies along a tensor's last dimension.
"""

import math

import torch
from torch import Tensor

from pyrobcnn.models.series.kalman import Dynamics
from pyrobcnn.models.series.structure import Structure

NOISE, LEVEL, SLOPE, DAMPING, DRIFT, MEMORY, FORGETTING, COEFFICIENT = range(8)
TILTS = slice(8, 11)  # how the noise's logarithm changes in each third of the span, going back
NUM_TREND_STATES = 4  # the level, the slope, the memory and the drift

_NOISE_FLOOR = 1e-4
_DIFFUSE = 1e6  # times the variance of a step, for a level of which nothing is known


def default_prior(structure: Structure, span: float, *, censored: bool) -> Tensor:
    """The mean and the standard deviation of each hyperparameter, [2, H], for series of about that span."""
    length = math.log(max(span, 20) / 20)
    size = -1.0 * censored
    trend = -2.5 * censored  # zeros hardly show a trend, so a strong prior one would stay
    entries = [
        (-0.6, 1.2),  # the noise
        (trend + 0.1 - 0.3 * length, 1.2),  # a step of the level
        (trend - 0.4 - 1.5 * length, 1.3),  # the slope
        (-1.4, 1.0),  # the rate at which that is damped
        (trend - 1.0 - length, 1.0),  # the drift, which is never damped
        (size - 0.5, 1.2),  # the memory
        (-1.5, 1.2),  # the rate at which that fades
        (size + 0.5, 1.8),  # the effect of another input, or of a special day
        *3 * [(0.0, 0.15 if censored else 0.5)],  # the tilts
    ]
    for season in structure.seasons:
        entries += [
            (size - 0.2, 1.6),  # the first harmonic
            (0.9, 0.7),  # the power by which the later ones fall
            (-math.log(300 * season.period), 1.8),  # the rate at which its shape changes
        ]
    return torch.tensor(entries, dtype=torch.float64).T


def step_variance(hyper: Tensor) -> Tensor:
    """About the variance of one step's surprise, which the prior of a series' scale is stated in."""
    return (2 * hyper[..., [NOISE, LEVEL, SLOPE, MEMORY]]).exp().sum(-1)


def diffuse_variance(hyper: Tensor) -> Tensor:
    """Of the first level, and of a level shift."""
    return _DIFFUSE * step_variance(hyper)


def noise_variance(hyper: Tensor, back: Tensor) -> Tensor:
    """Under `hyper`, [L, B, H], at rows that lie `back` spans before their series' end, [N, L]: [N, L, B]."""
    tilts = hyper[..., TILTS]
    count = tilts.shape[-1]
    thirds = (count * back[..., None] - torch.arange(count).to(back)).clamp(0, 1)
    log_noise = hyper[..., NOISE] + torch.einsum("nlk,lbk->nlb", thirds, tilts)
    return (2 * log_noise).exp() + _NOISE_FLOOR**2


def dynamics(
    hyper: Tensor, first_level: Tensor, structure: Structure, num_others: int, *, damped: bool
) -> Dynamics:
    """The prior over the state.

    The state holds the trend's values, two waves for each harmonic, and the effects of the special days and
    of the other inputs.

    Args:
        hyper: [L, B, H].
        first_level: The variance of the level at the first row, [L, B].
        structure: Has the seasons and the special days.
        num_others: The number of other inputs.
        damped: Whether the slope returns to 0. Otherwise it is a random walk, with the same steps.
    """
    values = hyper.exp().unbind(-1)
    zeros = torch.zeros_like(first_level)
    scales = [first_level.sqrt(), values[SLOPE], values[MEMORY], values[DRIFT]]
    rates = [zeros, values[DAMPING] * damped, values[FORGETTING], zeros]
    for index, season in enumerate(structure.seasons):
        size, smoothness, change = hyper[..., TILTS.stop + 3 * index :][..., :3].unbind(-1)
        for harmonic in season.harmonics:
            scales += 2 * [(size - smoothness * math.log(harmonic)).exp()]
            rates += 2 * [change.exp()]
    num_effects = structure.num_effects + num_others
    scales += num_effects * [values[COEFFICIENT]]
    rates += num_effects * [zeros]
    slope = 2 * values[DAMPING] * values[SLOPE] ** 2
    return Dynamics(torch.stack(scales, 1) ** 2, torch.stack(rates, 1), values[LEVEL] ** 2, slope)
