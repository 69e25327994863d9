"""Weak priors on a GP's hyperparameters, in standardised units.

A few rows cannot rule out that an input is useless, or that there is no noise. The marginal likelihood alone
then drives length-scales to infinity and the noise to nothing, and the GP is sure of what it has not seen.
Each function gives a Gaussian's log density on the logarithms, up to a constant.
"""

import math

from torch import Tensor

_SHARED_SPREAD = 1.5  # of what the log length-scales have in common, about log √Q
_OWN_SPREAD = 1.0  # of each about that
_INPUTS_THAT_LABELS_RANK = 8
_VARIANCE_SPREAD = 2.0  # of the log of f's variance, about 0
_NOISE_CENTRE = -4.0  # of the log of the noise's variance
_NOISE_SPREAD = 3.0


def log_lengthscale_prior(log_lengthscale: Tensor, *, has_labels: bool = False) -> Tensor:
    """From log ℓ, [..., Q], to [...]. Each is a shared level, plus a deviation of its own.

    Labels tell less about each input than numbers do, so with many inputs their deviations are held closer.
    """
    num_inputs = log_lengthscale.shape[-1]
    own_spread = _OWN_SPREAD * (min(1, _INPUTS_THAT_LABELS_RANK / num_inputs) if has_labels else 1)
    level = log_lengthscale.mean(-1)
    deviations = log_lengthscale - level[..., None]
    level_variance = _SHARED_SPREAD**2 + own_spread**2 / num_inputs
    of_level = (level - math.log(num_inputs) / 2).square() / level_variance
    of_deviations = deviations.square().sum(-1) / own_spread**2
    return -(of_level + of_deviations) / 2


def log_variance_prior(log_variance: Tensor) -> Tensor:
    """For the log of each kernel's variance."""
    return -(log_variance / _VARIANCE_SPREAD).square() / 2


def log_noise_prior(log_noise: Tensor) -> Tensor:
    """For the log of each noise's variance."""
    return -((log_noise - _NOISE_CENTRE) / _NOISE_SPREAD).square() / 2
