"""The guide of the GPyTorch baselines."""

from collections.abc import Iterable

import torch
from torch import Tensor

from pyrobcnn.guides.base import Draws, Recipe
from pyrobcnn.guides.gp import GPGuide
from pyrobcnn.models.base import Footprint
from pyrobcnn.models.baseline import Baseline
from pyrobcnn.rows import Inputs
from pyrobcnn.sites import add_term


class BaselineGuide(GPGuide):
    """For `ExactGP`, `SGPR` and `SVGP`. GPyTorch holds their posterior, so this has nothing to learn.

    `restarts` is as for `VSSGPGuide`.
    """

    suits = Baseline
    model: Baseline

    def __init__(self, model: Baseline, *, restarts: int | None = None) -> None:
        super().__init__(model, restarts)

    def forward(self, x: Inputs, y: Tensor | None = None, weights: Tensor | None = None) -> None:
        self.take_model(trains=False)
        if y is not None and (kl := self.model.kl()) is not None:
            add_term("extra_kl", kl)

    def reset(self, x: Inputs, y: Tensor, weights: Tensor | None) -> None:
        self.model.reset(x, y, weights)

    def condition(self, x: Inputs, y: Tensor, weights: Tensor | None = None) -> None:
        self.model.condition(x, y, weights)

    def finish(self, batches: Iterable[tuple[Inputs, ...]]) -> None:
        super().finish(batches)
        self.model.finish()

    def moments(self, x: Inputs) -> tuple[Tensor, Tensor]:
        return self.model.moments(x)

    def draw(self, x: Inputs, draws: Draws) -> Tensor:
        if draws.joint:
            raise ValueError(
                "A GPyTorch baseline cannot draw one function in chunks. "
                "pyro.infer.Predictive draws it for all the rows at once."
            )
        mean, variance = self.moments(x)
        return mean + variance.sqrt() * torch.randn(len(draws.indices), *mean.shape).to(mean)

    def footprint(self, x: Inputs, *, joint: bool) -> Footprint:
        return Footprint(self.model.num_inputs, self.model.num_outputs)

    def recipe(self) -> Recipe:
        if self.model.takes_minibatches:
            return Recipe(lr=0.05, batch_size=1024, steps=600, min_epochs=10)
        return Recipe(lr=1.0, batch_size=None, steps=4, lbfgs=True)
