"""GPyTorch's noise levels as a likelihood of ours."""

from typing import cast

import gpytorch
import torch
from linear_operator.operators import DiagLinearOperator, LinearOperator
from pyro.distributions import Normal
from torch import Tensor, nn
from torch.distributions import Distribution

from pyrobcnn.likelihoods.base import Likelihood, independent
from pyrobcnn.models.gp.base import NOISE_FLOOR


class NoiseLevel(gpytorch.likelihoods.GaussianLikelihood):
    """One output's noise, in standardised units. A training row of weight w has 1/w of its variance."""

    row_weights: Tensor | None

    def __init__(self) -> None:
        above_floor = gpytorch.constraints.GreaterThan(NOISE_FLOOR**2, torch.exp, torch.log)
        super().__init__(noise_constraint=above_floor)
        self.register_buffer("row_weights", None, persistent=False)

    def _shaped_noise_covar(self, base_shape: torch.Size, *args: object, **kwargs: object) -> LinearOperator:
        if self.row_weights is None:
            return super()._shaped_noise_covar(base_shape, *args, **kwargs)
        return DiagLinearOperator(self.noise / self.row_weights.to(self.noise))


class BaselineNoise(Likelihood):
    """Gaussian noise in the units of y, from a `NoiseLevel` for each output."""

    is_additive = True
    scale: Tensor

    def __init__(self, num_outputs: int) -> None:
        super().__init__()
        self.parts = nn.ModuleList(NoiseLevel() for _ in range(num_outputs))
        self.register_buffer("scale", torch.ones(num_outputs))

    @property
    def levels(self) -> list[NoiseLevel]:
        """The GPyTorch likelihood of each output."""
        return cast(list[NoiseLevel], list(self.parts))

    @property
    def noise(self) -> Tensor:
        """The standard deviation of the noise, [D]."""
        return self.scale * torch.cat([level.noise for level in self.levels]).sqrt()

    def forward(self, f: Tensor) -> Distribution:
        return independent(Normal(f, self.noise.expand_as(f), validate_args=False))

    def gaussian_noise(self) -> Tensor:
        return self.noise
