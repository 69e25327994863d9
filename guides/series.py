"""The guide of a `SeriesGP`: particles over its hyperparameters."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pyro
import torch
from numpy.typing import NDArray
from pyro.distributions import Delta
from torch import Tensor

from pyrobcnn import rows
from pyrobcnn.footprint import Footprint
from pyrobcnn.guides.base import Guide
from pyrobcnn.guides.tempering import tempered
from pyrobcnn.latent import Gaussians, Group, Latent, Request
from pyrobcnn.models.series.kalman import State
from pyrobcnn.models.series.model import SeriesGP
from pyrobcnn.rows import Inputs

_CHUNKS_A_GROUP = 8  # the filter's loop is slow, so it takes more draws at once than fit the cache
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

    def __init__(self, model: SeriesGP) -> None:
        super().__init__(model)
        self.register_buffer("particles", model.anchor.new_zeros(_KEPT, *model.latents()["hyper"]))
        self._last: State | None = None

    def learn(self, some: NDArray, advance: Callable[[float], object] = float) -> float:
        """Draw the particles, given those of the model's rows. Returns their log evidence."""
        affordable = _WORK // (len(some) * self.model.num_states**2)
        count = int(np.clip(affordable, 48, 128))
        prior = torch.randn(count, self.particles.shape[1], dtype=torch.float64)
        particles, log_evidence = tempered(lambda hyper: self.model.log_evidence(hyper, some), prior, advance)
        kept = torch.linspace(0, count - 1, _KEPT).round().long()
        self.particles.copy_(particles[kept])
        self._last = None
        return log_evidence

    def forward(self, x: Inputs, y: Tensor | None = None, weights: Tensor | None = None) -> None:
        index = self._sample_component("particle", _KEPT)
        pyro.sample("hyper", Delta(self.particles[index], event_dim=1))

    def predict_f(self, x: Inputs, request: Request) -> Latent:
        """A mixture of Gaussians, one for each particle."""
        particles = self.particles
        last = None
        if request.approximation == "mean":
            particles = particles.mean(0, keepdim=True)
        else:
            last = self._last_state()
        marginals = partial(self.model.marginals, x, particles, last)
        noise = self.model.noise(x, particles) if request.return_samples else None
        return Gaussians(marginals, self._draws(x, request), noise)

    def rows_at_once(self, x: Inputs, request: Request) -> int:
        """A path runs through all the rows."""
        return rows.count(x)

    def footprint(self, x: Inputs, *, joint: bool) -> Footprint:
        """To draw a path through the training rows, the smoother keeps a state for each."""
        num_rows = len(self.model.y) + rows.count(x)
        return Footprint(1, 1, per_draw=num_rows * self.model.num_states // _CHUNKS_A_GROUP)

    def draw(self, x: Inputs, group: Group) -> Tensor:
        chosen = [(group.first_component + index) % _KEPT for index in group.indices]
        last = State(*(part[..., chosen] for part in self._last_state()))
        return self.model.sample_f(x, self.particles[chosen], last)

    def _last_state(self) -> State:
        self._last = self._last or self.model.edge(self.particles, 1)
        return self._last
