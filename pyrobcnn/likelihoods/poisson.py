"""Counts whose variance is their mean."""

import math

import torch
from pyro.distributions import Poisson
from torch import Tensor
from torch.distributions import Distribution

from pyrobcnn.likelihoods.base import Likelihood, independent
from pyrobcnn.likelihoods.marginals import cdf_inside

MOST_LOG_MEAN = 40.0  # beyond this a mean overflows, as it can under the prior


class CountLikelihood(Likelihood):
    """Counts cannot be standardised, so a network starts from their mean."""

    shifts_start = True

    def starting_shift(self, f: Tensor, y: Tensor) -> Tensor:
        log_mean_of_y = (y.reshape(f.shape).to(f).mean(0) + 1 / len(y)).log()
        log_mean_of_model = f.logsumexp(0) - math.log(len(f))
        gap = log_mean_of_y - log_mean_of_model
        return gap * (gap.abs() > 2)  # a network that is nearer than that may have been trained


class PoissonLikelihood(CountLikelihood):
    """f holds the logarithm of each count's mean."""

    def forward(self, f: Tensor) -> Distribution:
        rate = f.clamp(-MOST_LOG_MEAN, MOST_LOG_MEAN).exp()
        return independent(Poisson(rate, validate_args=False))


@cdf_inside.register
def _cdf(d: torch.distributions.Poisson, y: Tensor) -> Tensor:
    return torch.special.gammaincc(y + 1, d.rate)
