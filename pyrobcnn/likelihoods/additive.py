"""What the likelihoods with y = f + noise share."""

import torch
from torch import Tensor, nn

from pyrobcnn import checks
from pyrobcnn.likelihoods.base import Likelihood, check_width


class AdditiveLikelihood(Likelihood):
    """One scale of noise for each output, learned unless `learn` is false."""

    is_additive = True
    floor: Tensor

    def __init__(self, num_outputs: int = 1, *, noise: float = 0.3, learn: bool = True) -> None:
        super().__init__()
        num_outputs = checks.count("num_outputs", num_outputs)
        start = torch.full((num_outputs,), checks.positive("noise", noise))
        self.log_noise = nn.Parameter(start.log(), requires_grad=learn)
        self.register_buffer("floor", torch.zeros(num_outputs))  # a GP raises it to keep Cholesky safe

    @property
    def noise(self) -> Tensor:
        """The scale of the noise on each output, [D]."""
        return torch.hypot(self.log_noise.exp(), self.floor)

    def mean_and_noise(self, f: Tensor) -> tuple[Tensor, Tensor]:
        """The location and the scale of the targets, each in the shape of f."""
        check_width(self, self.log_noise, f)
        return f, self.noise.expand_as(f)

    @torch.no_grad()
    def start_noise(self, noise: Tensor, floor: Tensor, *, given: bool) -> None:
        if len(self.log_noise) == 1:  # shared between the outputs
            noise = noise.mean()
            floor = floor.min()
        self.floor.copy_(floor)
        if self.log_noise.requires_grad or given:
            self.log_noise.copy_(noise.log())
