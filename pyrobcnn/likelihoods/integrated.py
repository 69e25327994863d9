"""For a model that has integrated its function out."""

from pyro.distributions import Normal
from torch import Tensor
from torch.distributions import Distribution

from pyrobcnn.likelihoods.base import Likelihood, independent


class IntegratedLikelihood(Likelihood):
    """f holds the mean and the variance of a Gaussian function value, and the variance of the noise on it."""

    def forward(self, f: Tensor) -> Distribution:
        return independent(Normal(f[..., :1], (f[..., 1:2] + f[..., 2:]).sqrt(), validate_args=False))

    def integrated_variance(self, draws: Tensor) -> Tensor:
        return draws[..., 1:2].mean(0)
