"""The posterior over f at any rows of any of the series, under given particles."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyrobcnn.likelihoods.warped_mixture import Link
from pyrobcnn.models.series import kalman, prior
from pyrobcnn.models.series.comovement import Factors
from pyrobcnn.models.series.panel import Asked, Batch
from pyrobcnn.models.series.state_space import Particles, Sets, StateSpace, System

_KEPT_VALUES = 2**24  # of the series' last states, which spare a forecast from filtering the training rows
_GOLDEN = 0.6180339887  # its multiples spread evenly between 0 and 1


class _Run(NamedTuple):
    """One run of the filter over some of the rows that are asked about."""

    batch: Batch
    sets: Sets
    system: System
    start: (
        kalman.State | None
    )  # if the rows all lie beyond the training rows, the state at the nearest of those


class Forecaster:
    """Answers for M rows of x, [M, Q], under each of P particles. Rows with a new key take the stand-in's.

    Args:
        space: The series.
        particles: Their latent values.
        device: Where the filter runs, and where the answers are.
    """

    def __init__(self, space: StateSpace, particles: Particles, device: torch.device) -> None:
        self.space = space
        self.particles = particles
        self.device = device
        self._count = particles.scale.shape[1]
        self._last_states: dict[int, kalman.State] = {}

    def marginals(self, x: NDArray) -> tuple[Tensor, Tensor]:
        """The mean and the variance of f, each [P, M, 1]."""
        mean = torch.empty(len(x), self._count, dtype=torch.float64, device=self.device)
        variance = torch.empty_like(mean)
        for batch, sets, (dynamics, rows, offset, _), start in self._runs(x, 1):
            if start is None:
                own_mean, own_variance = (values[:, :, 0] for values in kalman.smoothed(dynamics, rows)[:2])
            else:
                own_mean, own_variance = kalman.forecast(dynamics, rows, start)
            where = np.nonzero(batch.asked >= 0)
            mean[batch.asked[where]] = (offset + sets.scale * own_mean)[where]
            variance[batch.asked[where]] = (sets.scale**2 * own_variance.clamp_min(0))[where]
        return mean.T[..., None].contiguous(), variance.T[..., None].contiguous()

    def paths(self, x: NDArray, count: int) -> Tensor:
        """That many draws of f for each particle, [count, P, M, 1], in which the series move together.

        Rows from before a series began have a path of their own.
        """
        paths = torch.empty(count, self._count, len(x), dtype=torch.float64, device=self.device)
        surprises = self._factors(x, self.space.population.slow_loadings).surprises(count * self._count)
        for batch, sets, (dynamics, rows, offset, _), start in self._runs(x, count):
            where = np.nonzero(batch.asked >= 0)
            standard = paths.new_empty(*batch.y.shape, count, self._count)
            others = np.nonzero(batch.asked < 0)
            standard[others] = torch.randn_like(standard[others])
            standard[where] = surprises(batch.asked[where]).unflatten(1, (count, -1))
            if start is None:
                f = kalman.simulate_smoothed(dynamics, rows, standard)
            else:
                f = kalman.simulate(dynamics, rows, standard, start)
            f = offset[..., None] + sets.scale[:, None] * f
            paths[:, :, batch.asked[where]] = f[where].permute(1, 2, 0)
        return paths[..., None]

    def errors(self, x: NDArray) -> Callable[[int], Tensor]:
        """A function that gives T draws of the standardised noise, [T, M, 1]."""
        factors = cache(lambda: self._factors(x, self.space.population.fast_loadings))
        return lambda count: factors().surprises(count)(np.arange(len(x))).T[..., None]

    def noise_and_link(self, x: NDArray) -> tuple[Tensor, Link]:
        """The noise's standard deviation, [P, M, 1], and the link to the targets.

        In a series that keeps having outliers, that share of the particles expects one at each row.
        """
        space = self.space
        series = self.series_of(x)
        ahead = space.ahead(x, series)
        sets = self.particles.of(series, self.device)
        back = torch.from_numpy(-ahead / space.population.span).to(self.device)
        noise = sets.scale * prior.noise_variance(sets.hyper, back[None])[0].sqrt()

        share, size = space.population.outliers[series].T
        first = np.floor(_GOLDEN * (ahead.round() + 7 * series) % 1 * self._count)
        is_wild = (np.arange(self._count) - first[:, None]) % self._count < (share * self._count).round()[
            :, None
        ]
        noise = noise.hypot(torch.from_numpy(is_wild * size[:, None]).to(noise))
        return noise.T[..., None].contiguous(), space.scales.link(
            series, sets.warp.T.contiguous(), space.whole
        )

    def series_of(self, x: NDArray) -> NDArray:
        """The series of each row, [M]."""
        keys = self.space.columns.keys
        return self.space.panel.find(x[:, keys], keys)

    def has_new_combination(self, x: NDArray) -> bool:
        """Whether a row names a new series by known keys alone, which no one column's reader can notice."""
        panel = self.space.panel
        keys = self.space.columns.keys
        if not keys:
            return False
        new = x[self.series_of(x) == len(panel.lengths) - 1][:, keys]
        return bool(len(new) and (new <= panel.x[panel.starts[:-2]][:, keys].max(0)).all(1).any())

    def _factors(self, x: NDArray, loadings: NDArray) -> Factors:
        times = self.space.structure.clock.steps(x[:, self.space.columns.time])
        return Factors(times, self._owners(x), loadings[self.series_of(x)], self.device)

    def _owners(self, x: NDArray) -> NDArray:
        """A label for each row's series, [M], which tells new ones apart too."""
        series = self.series_of(x)
        keys = self.space.columns.keys
        is_new = series == len(self.space.panel.lengths) - 1
        if keys and is_new.any():
            series[is_new] += np.unique(x[is_new][:, keys], axis=0, return_inverse=True)[1].ravel()
        return series

    def _runs(self, x: NDArray, num_targets: int) -> Iterator[_Run]:
        """Cover the rows. A series with a row among its training rows is smoothed, and any other forecast."""
        space = self.space
        time = space.columns.time
        owners = self._owners(x)
        series = self.series_of(x)
        ahead = space.ahead(x, series)
        is_before = ahead < space.ahead(space.panel.x[space.panel.starts[series]], series)
        is_smoothed = ~is_before & np.isin(owners, owners[~is_before & (ahead <= 0)])
        for chosen, direction in ((is_smoothed, 0), (is_before, -1), (~is_smoothed & ~is_before, 1)):
            positions = np.flatnonzero(chosen)
            positions = positions[np.argsort(owners[positions], kind="stable")]
            _, firsts, counts = np.unique(owners[positions], return_index=True, return_counts=True)
            own = series[positions[firsts]]
            lengths = counts + space.panel.lengths[own]
            for some in space.groups(own, lengths, self._count, self.device, num_targets):
                rows = np.concatenate([positions[firsts[at] : firsts[at] + counts[at]] for at in some])
                asked = Asked(x[rows], np.arange(len(some)).repeat(counts[some]), rows)
                sets = self.particles.of(own[some], self.device)
                if direction:
                    yield self._beyond(own[some], sets, asked, direction)
                else:
                    batch = space.panel.batch(own[some], time, asked=asked)
                    system = space.system(batch, sets, doubts_last_row=True)
                    yield _Run(batch, sets, system._replace(rows=system.gaussian(), upper=None), None)

    def _beyond(self, series: NDArray, sets: Sets, asked: Asked, direction: int) -> _Run:
        """A run from the last training row onwards or, in the direction −1, from the first backwards."""
        space = self.space
        batch = space.panel.edge(series, space.columns.time, direction, asked)
        dynamics, rows = space.covariances(batch, sets)
        offset = torch.from_numpy(space.offset(batch, rows.design.cpu().numpy())).to(self.device)[..., None]
        return _Run(batch, sets, System(dynamics, rows, offset, None), self._edge(series, sets, direction))

    def _edge(self, series: NDArray, sets: Sets, direction: int) -> kalman.State:
        kept = self._last_states if direction == 1 else {}
        if all(one in kept for one in series.tolist()):
            return kalman.State(*map(torch.stack, zip(*map(kept.__getitem__, series.tolist()), strict=True)))
        batch = self.space.panel.batch(series, self.space.columns.time, direction=direction)
        system = self.space.system(batch, sets, doubts_last_row=direction == 1)
        state = kalman.last_state(system.dynamics, system.gaussian())
        if (len(kept) + len(series)) * state.covariance[0].numel() <= _KEPT_VALUES:
            kept.update(zip(series.tolist(), map(kalman.State, *state), strict=True))
        return state
