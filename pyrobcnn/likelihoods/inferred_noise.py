"""For a model whose own latent variables set the noise level of each row."""

from pyro.distributions import Normal
from torch import Tensor
from torch.distributions import Distribution

from pyrobcnn.likelihoods.base import Likelihood, independent


class InferredNoiseLikelihood(Likelihood):
    """y = f + Gaussian noise, whose level comes with the posterior over f, as `Marginals.noise`."""

    def forward(self, f: Tensor, noise: Tensor | float = 1.0) -> Distribution:
        return independent(Normal(f, noise, validate_args=False))
