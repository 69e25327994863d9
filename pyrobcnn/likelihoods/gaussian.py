"""Gaussian noise of one level."""

from pyro.distributions import Normal
from torch import Tensor
from torch.distributions import Distribution

from pyrobcnn.likelihoods.additive import AdditiveLikelihood
from pyrobcnn.likelihoods.base import independent


class GaussianLikelihood(AdditiveLikelihood):
    """y = f + Gaussian noise, with one standard deviation for each output.

    Args:
        num_outputs: D, the number of targets. With 1, all outputs share one level.
        noise: Where the standard deviation starts.
        learn: Whether training changes it.
    """

    def forward(self, f: Tensor) -> Distribution:
        return independent(Normal(*self.mean_and_noise(f), validate_args=False))

    def gaussian_noise(self) -> Tensor | None:
        """A subclass that changes the distribution loses the closed forms."""
        methods = ("forward", "mean_and_noise")
        plain = all(getattr(type(self), name) is getattr(GaussianLikelihood, name) for name in methods)
        return self.noise if plain else None
