"""The guide of the GPyTorch baselines."""

from collections.abc import Iterable
from functools import partial
from typing import cast

import torch
from torch import Tensor

from pyrobcnn import rows
from pyrobcnn.footprint import Footprint
from pyrobcnn.guides.base import Recipe
from pyrobcnn.guides.gp import NETWORK_RECIPE, GPGuide
from pyrobcnn.latent import Group, Marginals, Request
from pyrobcnn.models.gp.baseline import Baseline
from pyrobcnn.models.gp.exact import SGPR, ExactGP
from pyrobcnn.rows import Inputs
from pyrobcnn.sites import add_term


class BaselineGuide(GPGuide):
    """The guide of `ExactGP`, `SGPR` and `SVGP`. GPyTorch holds their posterior, so it learns nothing.

    Args:
        model: The model to guide.
        restarts: How many starts `fit` tries. The default is 4 for one or two inputs, and 1 for more.
    """

    suits = Baseline
    model: Baseline

    def __init__(self, model: Baseline, *, restarts: int | None = None) -> None:
        super().__init__(model, restarts)

    def forward(self, x: Inputs, y: Tensor | None = None, weights: Tensor | None = None) -> None:
        self.take_model(trains=False)
        if y is not None:
            add_term("extra_kl", self.model.kl() - self.model.log_hyperprior())

    def reset(self, x: Tensor, y: Tensor, weights: Tensor | None) -> None:
        self.model.reset(x, y, weights)

    def condition(self, x: Inputs, y: Tensor, weights: Tensor | None = None) -> None:
        self.model.condition(x, y, weights)

    def finish(self, batches: Iterable[tuple[Inputs, ...]]) -> None:
        self.take_model(trains=False)
        super().finish(batches)
        self.model.finish()

    def marginals(self, x: Tensor) -> Marginals:
        return self.model.marginals(x)

    def rows_at_once(self, x: Inputs, request: Request) -> int:
        """A whole function needs the covariance of all the rows, so it cannot be drawn in chunks."""
        return rows.count(x) if request.joint else super().rows_at_once(x, request)

    def draw(self, x: Inputs, group: Group) -> Tensor:
        x = rows.single(x, "A GP")
        first = group.first_component + group.indices.start
        if group.joint:
            return self.model.sample_f(x, len(group.indices), first, group.set_size)
        mean, variance, _ = self.marginals(x)
        particles = (first + torch.arange(len(group.indices))) % len(mean)
        return _drawn(mean[particles], cast(Tensor, variance)[particles])

    def footprint(self, x: Inputs, *, joint: bool) -> Footprint:
        return Footprint(self.model.num_inputs, self.model.num_outputs)

    def recipe(self) -> Recipe:
        if not self.model.takes_minibatches:
            return Recipe(lr=1.0, batch_size=None, steps=4, lbfgs=True)
        if self.model.body is not None:
            return NETWORK_RECIPE
        batch_size = 1024 if len(self.model.kernels) == self.model.num_outputs else 256
        return Recipe(lr=0.05, batch_size=batch_size, steps=600, min_epochs=10)

    def _log_evidence(self, x: Tensor, y: Tensor) -> Tensor:
        if isinstance(self.model, ExactGP | SGPR):
            return self.model.log_evidence(x, y)
        marginals = self.marginals(x)
        mean = marginals.mean[0]
        variance = cast(Tensor, marginals.variance)[0]
        expected = self._expected_log_likelihood(partial(_drawn, mean, variance), mean, variance, y)
        return expected - self.model.kl()


def _drawn(mean: Tensor, variance: Tensor) -> Tensor:
    return mean + variance.clamp_min(1e-300).sqrt() * torch.randn_like(mean)
