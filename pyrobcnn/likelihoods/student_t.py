"""Noise with heavy tails, which a few wild targets cannot drag about."""

import math

import scipy
import torch
from pyro.distributions import StudentT
from torch import Tensor, nn
from torch.distributions import Distribution

from pyrobcnn import checks
from pyrobcnn.likelihoods.additive import AdditiveLikelihood
from pyrobcnn.likelihoods.base import independent
from pyrobcnn.likelihoods.marginals import cdf_inside, with_slope


class StudentTLikelihood(AdditiveLikelihood):
    """y = f + noise · t, with a scale and degrees of freedom for each output.

    Args:
        num_outputs: D, the number of targets. With 1, all outputs share their parameters.
        noise: Where the scale starts.
        df: Where the degrees of freedom start. They stay above 2, so that the variance is finite.
        learn: Whether training changes those two.
    """

    def __init__(
        self, num_outputs: int = 1, *, noise: float = 0.3, df: float = 4.0, learn: bool = True
    ) -> None:
        super().__init__(num_outputs, noise=noise, learn=learn)
        if checks.positive("df", df) <= 2:
            raise ValueError(f"df must be above 2, for the variance to be finite, but is {df}.")
        self.log_excess_df = nn.Parameter(torch.full((num_outputs,), math.log(df - 2)), requires_grad=learn)

    @property
    def df(self) -> Tensor:
        """The degrees of freedom, [D]."""
        return 2 + self.log_excess_df.clamp(-7, 7).exp()

    def forward(self, f: Tensor) -> Distribution:
        return independent(StudentT(self.df, *self.mean_and_noise(f), validate_args=False))


@cdf_inside.register
def _cdf(d: torch.distributions.StudentT, y: Tensor) -> Tensor:
    z = (y - d.loc) / d.scale
    value = z.new_tensor(scipy.special.stdtr(d.df.numpy(force=True), z.numpy(force=True)))
    return with_slope(value, z, d.log_prob(y).exp() * d.scale) if z.requires_grad else value
