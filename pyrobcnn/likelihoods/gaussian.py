"""Gaussian noise of one level."""

from pyro.distributions import Normal
from torch import Tensor
from torch.distributions import Distribution

from pyrobcnn.likelihoods.additive import AdditiveLikelihood
from pyrobcnn.likelihoods.base import independent


class GaussianLikelihood(AdditiveLikelihood):
    """y = f + noise, with one standard deviation for each output, learned unless `learn` is false."""

    def forward(self, f: Tensor) -> Distribution:
        return independent(Normal(*self.mean_and_noise(f), validate_args=False))

    def gaussian_noise(self) -> Tensor | None:
        """A subclass that changes the distribution loses the closed forms."""
        plain = all(
            getattr(type(self), m) is getattr(GaussianLikelihood, m) for m in ("forward", "mean_and_noise")
        )
        return self.noise if plain else None
