"""The guide of a `SeriesGP`: particles over its hyperparameters."""

from collections.abc import Callable

import numpy as np
import pyro
import torch
from numpy.typing import NDArray
from pyro.distributions import Categorical, Delta
from torch import Tensor

from pyrobcnn.guides.base import Draws, Guide
from pyrobcnn.guides.tempering import tempered
from pyrobcnn.models.kalman import State
from pyrobcnn.models.series import SeriesGP
from pyrobcnn.rows import Inputs

_KEPT = 32
_MOST_ROWS = 1000  # that the hyperparameters of a long series are learned from
_WORK = 30_000_000  # rows × particles × states², in one pass of the filter


def affordable_rows(total: int) -> NDArray:
    """All the rows or, of a long series, its end and three earlier stretches."""
    if total <= _MOST_ROWS:
        return np.arange(total)
    last = total - _MOST_ROWS // 2
    starts = np.linspace(0, last, 3, endpoint=False).astype(int)
    return np.append(starts[:, None] + np.arange(_MOST_ROWS // 6), np.arange(last, total))


class SeriesGuide(Guide):
    """A prediction averages over all the particles, and so carries the doubt about trend and season."""

    suits = SeriesGP
    model: SeriesGP
    particles: Tensor
    draws_are_fixed = True

    def __init__(self, model: SeriesGP) -> None:
        super().__init__(model)
        self.register_buffer("particles", model.anchor.new_zeros(_KEPT, *model.latents()["hyper"]))
        self._last: State | None = None

    def learn(self, some: NDArray, advance: Callable[[float], object] = float) -> float:
        """Draw the particles, given those of the model's rows. Returns their log evidence."""
        count = int(np.clip(_WORK // (len(some) * self.model.num_states**2), 48, 128))
        prior = torch.randn(count, self.particles.shape[1], dtype=torch.float64)
        particles, log_evidence = tempered(lambda hyper: self.model.log_evidence(hyper, some), prior, advance)
        self.particles.copy_(particles[torch.linspace(0, count - 1, _KEPT).round().long()])
        self._last = None
        return log_evidence

    def forward(self, x: Inputs, y: Tensor | None = None, weights: Tensor | None = None) -> None:
        choice = Categorical(self.particles.new_ones(_KEPT))
        index = pyro.sample("particle", choice, infer={"is_auxiliary": True})
        pyro.sample("hyper", Delta(self.particles[index], event_dim=1))

    def num_draws(self, wanted: int | None) -> int:
        return _KEPT

    def draw(self, x: Inputs, draws: Draws) -> Tensor:
        self._last = self._last or self.model.edge(self.particles, 1)
        return self.model.moments(x, self.particles, self._last)[list(draws.indices)]

    def at_mean(self, x: Inputs) -> Tensor:
        return self.model.moments(x, self.particles.mean(0, keepdim=True))
