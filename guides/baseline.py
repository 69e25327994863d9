"""The guide of the GPyTorch baselines."""

import torch
from torch import Tensor

from pyrobcnn.guides.base import Footprint, Recipe
from pyrobcnn.guides.gp import GPGuide
from pyrobcnn.models.baseline import Baseline
from pyrobcnn.models.svgp import SVGP
from pyrobcnn.sites import add_term


class BaselineGuide(GPGuide):
    """For `ExactGP`, `SGPR` and `SVGP`. GPyTorch holds their posterior, so this has nothing to learn.

    `restarts` is as for `VSSGPGuide`.
    """

    suits = Baseline
    model: Baseline

    def __init__(self, model: Baseline, *, restarts: int | None = None) -> None:
        super().__init__(model, restarts)

    def forward(self, x: Tensor, y: Tensor | None = None) -> None:
        if y is not None and (kl := self.model.kl()) is not None:
            add_term("extra_kl", kl)

    def reset(self, x: Tensor, y: Tensor) -> None:
        self.model.reset(x, y)

    def condition(self, x: Tensor, y: Tensor) -> None:
        self.model.condition(x, y)

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.model.moments(x)

    def at_mean(self, x: Tensor) -> Tensor:
        return self.moments(x)[0]

    def draw(self, x: Tensor, num_draws: int, *, joint: bool) -> Tensor:
        if joint:
            raise ValueError(
                "A GPyTorch baseline cannot draw one function in chunks. "
                "pyro.infer.Predictive draws it for all the rows at once."
            )
        mean, variance = self.moments(x)
        return mean + variance.sqrt() * torch.randn(num_draws, *mean.shape).to(mean)

    def footprint(self, x: Tensor, *, joint: bool) -> Footprint:
        return Footprint(self.model.num_inputs, self.model.num_outputs)

    def recipe(self) -> Recipe:
        if isinstance(self.model, SVGP):
            return Recipe(lr=0.05, batch_size=1024, steps=600, min_epochs=10)
        return Recipe(lr=1.0, batch_size=None, steps=4, lbfgs=True)
