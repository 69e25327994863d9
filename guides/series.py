"""The guide of a `SeriesGP`: particles over the latent values of each series."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import pyro
from pyro.distributions import Delta
from torch import Tensor

from pyrobcnn import rows
from pyrobcnn.footprint import Footprint
from pyrobcnn.guides import series_learning
from pyrobcnn.guides.base import Guide
from pyrobcnn.latent import Group, Latent, Request
from pyrobcnn.likelihoods.linked import LinkedGaussians
from pyrobcnn.messages import warn
from pyrobcnn.models.series.forecasting import Forecaster
from pyrobcnn.models.series.model import SeriesGP, as_array
from pyrobcnn.models.series.state_space import Particles
from pyrobcnn.rows import Inputs

_CHUNKS_A_GROUP = 4  # the filter's loop is slow, so it takes more draws at once than fit the cache


class SeriesGuide(Guide):
    """A prediction averages over all the particles, and so carries the doubt about trend and season."""

    suits = SeriesGP
    model: SeriesGP
    particles: Particles

    def __init__(self, model: SeriesGP) -> None:
        super().__init__(model)
        self._kept: Forecaster | None = None

    def learn(self, seed: int, advance: Callable[[float], object] = float) -> None:
        """Draw the particles, given the rows that the model was started with.

        Args:
            seed: Repeats the result.
            advance: Told how many more series are done.
        """
        self.particles = series_learning.learn(self.model, seed, advance)
        self._kept = None

    def get_extra_state(self) -> dict[str, Tensor]:
        """The particles, which stay on the CPU."""
        return self.particles._asdict() if hasattr(self, "particles") else {}

    def set_extra_state(self, state: Mapping[str, Tensor]) -> None:
        self.particles = Particles(**state)
        self._kept = None

    def forward(self, x: Inputs, y: Tensor | None = None, weights: Tensor | None = None) -> None:
        bank, positions, scale, warp = (values.to(self.anchor.device) for values in self.particles)
        index = self._sample_component("particle", scale.shape[1])
        pyro.sample("hyper", Delta(bank[positions.T[index].long()], event_dim=2))
        pyro.sample("variance", Delta(scale.T[index] ** 2, event_dim=1))
        pyro.sample("warp", Delta(warp.T[index].to(bank), event_dim=1))

    def predict_f(self, x: Inputs, request: Request) -> Latent:
        """A mixture of Gaussians, one for each particle."""
        forecaster = self._forecaster()
        if request.approximation == "mean":
            forecaster = Forecaster(self.model.space, self.particles.mean(), forecaster.device)
        asked = as_array(x)
        if forecaster.has_new_combination(asked):
            warn(
                "Some rows name a series that had no training rows, though each of its keys is known. It is "
                "forecast as a new series, with a wide interval."
            )
        noise, link = forecaster.noise_and_link(asked)
        marginals = partial(forecaster.marginals, asked)
        return LinkedGaussians(marginals, self._draws(x, request), noise, link, forecaster.errors(asked))

    def rows_at_once(self, x: Inputs, request: Request) -> int:
        """A path runs through all the rows."""
        return rows.count(x)

    def footprint(self, x: Inputs, *, joint: bool) -> Footprint:
        """A path through a series' training rows has a value at each."""
        num_rows = int(self.model.space.panel.lengths.max()) + rows.count(x)
        return Footprint(1, 1, per_draw=num_rows // _CHUNKS_A_GROUP)

    def draw(self, x: Inputs, group: Group) -> Tensor:
        count = self.particles.scale.shape[1]
        first = (group.first_component + group.indices.start) % count
        paths = self._forecaster().paths(as_array(x), math.ceil(len(group.indices) / count))
        return paths.roll(-first, 1).flatten(0, 1)[: len(group.indices)]

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_kept": None}

    def _forecaster(self) -> Forecaster:
        """It remembers the series' last states, for as long as the model stays on its device."""
        if self._kept is None or self._kept.device != self.model.anchor.device:
            self._kept = Forecaster(self.model.space, self.particles, self.model.anchor.device)
        return self._kept
