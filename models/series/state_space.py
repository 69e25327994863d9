"""A panel's series as state-space models: from rows and hyperparameters to what the Kalman filter takes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyrobcnn.devices import sized_for
from pyrobcnn.likelihoods.warp import Warp
from pyrobcnn.models.series import censoring, kalman, prior
from pyrobcnn.models.series.panel import Batch, Panel, chunks
from pyrobcnn.models.series.population import Population
from pyrobcnn.models.series.scales import Scales
from pyrobcnn.models.series.structure import Structure

_CACHED = 2**18  # values of the filter's state, so that it stays in a CPU's cache
_HELD = 2**22  # values of all the rows of a batch
_EXACT = 1e-4  # half the range that stands for an exact target, in a censored series


class Columns(NamedTuple):
    """The roles of the columns of x."""

    time: int
    keys: list[int]
    others: list[int]


class Sets(NamedTuple):
    """B sets of the latent values of each of L series."""

    hyper: Tensor  # [L, B, H]
    scale: Tensor  # [L, B]
    warp: Tensor  # [L, B], which of the series' warps


class Particles(NamedTuple):
    """P sets for each of G series. The hyperparameters come from a bank that they all share."""

    bank: Tensor  # [K, H]
    positions: Tensor  # [G, P], in the bank
    scale: Tensor  # [G, P]
    warp: Tensor  # [G, P]

    @classmethod
    def of_draws(cls, hyper: Tensor, variance: Tensor, warp: Tensor) -> "Particles":
        """From any number of draws of the model's sites, [..., G, H] and [..., G]."""
        count = variance.shape[-1]
        bank = hyper.detach().cpu().flatten(0, -2)
        positions = torch.arange(len(bank)).view(-1, count).T
        scale = variance.detach().cpu().sqrt().reshape(-1, count).T
        return cls(bank, positions, scale, warp.cpu().reshape(-1, count).T)

    def of(self, series: NDArray, device: torch.device) -> Sets:
        """The sets of those series."""
        hyper = self.bank[self.positions[series].long()]
        return Sets(hyper.to(device), self.scale[series].to(device), self.warp[series].long().to(device))

    def mean(self) -> "Particles":
        """One set for each series: its mean hyperparameters and scale, and its commonest warp."""
        hyper = sum(self.bank[positions.long()] for positions in self.positions.T) / self.positions.shape[1]
        variance = (2 * self.scale.log().mean(1)).exp()
        return Particles.of_draws(torch.as_tensor(hyper), variance, self.warp.long().mode(1).values)


class System(NamedTuple):
    """A batch as the filter takes it, in units of each set's scale."""

    dynamics: kalman.Dynamics
    rows: kalman.Observations
    offset: Tensor  # [N, L, 1], the prior mean of f, which is not in those units
    upper: Tensor | None  # if the series are censored, the upper ends of the ranges that begin at `rows.y`

    def gaussian(self) -> kalman.Observations:
        """The rows, or Gaussian observations that stand for them."""
        return self.rows if self.upper is None else censoring.propagated(self.dynamics, self.rows, self.upper)


@dataclass(frozen=True)
class StateSpace:
    """Everything about the series but their particles. It is on the CPU, and makes tensors anywhere."""

    columns: Columns
    structure: Structure
    whole: bool
    damped: bool
    panel: Panel
    scales: Scales
    population: Population

    @property
    def num_states(self) -> int:
        """S."""
        return self.population.pattern.shape[1]

    def groups(
        self, series: NDArray, lengths: NDArray, num_sets: int, device: torch.device, num_targets: int = 1
    ) -> Iterator[NDArray]:
        """The positions in `series` of each batch. A batch is all censored or all not.

        Args:
            series: Those to run.
            lengths: The rows that each will have.
            num_sets: B.
            device: Where they will run.
            num_targets: R.
        """
        size = self.num_states
        most_series = sized_for(device, _CACHED) // (num_sets * size * max(size, num_targets))
        most_rows = sized_for(device, _HELD) // (num_sets * max(size, num_targets))
        for kind in (False, True):
            own = np.flatnonzero(self.scales.is_censored[series] == kind)
            yield from (own[some] for some in chunks(lengths[own], max(most_series, 1), most_rows))

    def ahead(self, x: NDArray, series: NDArray) -> NDArray:
        """How many steps each row of x, [..., L, Q], lies after the last training row of its series, [L]."""
        steps = self.structure.clock.steps
        last = self.panel.x[self.panel.starts[series + 1] - 1, self.columns.time]
        return steps(x[..., self.columns.time]) - steps(last)

    def design(self, batch: Batch) -> NDArray:
        """h at each row, [N, L, S]."""
        shape = batch.y.shape
        trend = np.stack(np.broadcast_arrays(1.0, 0.0, 1.0, self.ahead(batch.x, batch.series)), -1)
        features = self.structure.features(batch.x[..., self.columns.time].ravel()).reshape(*shape, -1)
        centred = batch.x[..., self.columns.others] - self.scales.input_centre[batch.series]
        return np.concatenate([trend, features, centred / self.scales.input_unit[batch.series]], -1)

    def offset(self, batch: Batch, design: NDArray) -> NDArray:
        """The prior mean of f, [N, L]. A young series starts from the pattern of the others."""
        pattern = self.population.pattern[self.scales.is_censored[batch.series].astype(int)]
        return (design * pattern).sum(2) * self.population.is_young[batch.series]

    def warp(self, series: NDArray, device: torch.device) -> tuple[Warp, Tensor, Tensor]:
        """The W warps of L series, and their centres and units, each [L, W]."""
        knees, top, floor, centre, unit = (
            torch.from_numpy(own[series]).to(device) for own in self.scales[:5]
        )
        return Warp(knees, top[:, None], floor[:, None], self.whole), centre, unit

    def covariances(self, batch: Batch, sets: Sets) -> tuple[kalman.Dynamics, kalman.Observations]:
        """All of a batch's system that does not depend on its targets, which are left as 0."""
        hyper = sets.hyper
        ahead = self.ahead(batch.x, batch.series)
        elapsed = np.abs(np.diff(ahead, axis=0, prepend=ahead[:1])).round(6)
        shifts = np.abs(np.diff(batch.epochs, axis=0, prepend=batch.epochs[:1]))
        to_come = np.abs(np.diff(ahead.clip(0), axis=0, prepend=0)) * self.population.shifts[batch.series]

        def tensor(values: NDArray) -> Tensor:
            return torch.from_numpy(np.ascontiguousarray(values)).to(hyper)

        spread = tensor(self.scales.level_spread[batch.series])
        diffuse = prior.diffuse_variance(hyper)
        first_level = torch.where(spread.isinf()[:, None], diffuse, (spread[:, None] / sets.scale) ** 2)
        dynamics = prior.dynamics(
            hyper, first_level, self.structure, len(self.columns.others), damped=self.damped
        )
        noise = (
            prior.noise_variance(hyper, tensor(-ahead / self.population.span))
            / tensor(batch.weights)[..., None]
        )
        jump = tensor(shifts)[..., None] * diffuse + tensor(to_come)[..., None] / sets.scale**2
        y = noise.new_zeros(*batch.y.shape, 1, 1)
        return dynamics, kalman.Observations(elapsed, jump, tensor(self.design(batch)), y, noise)

    def system(self, batch: Batch, sets: Sets, *, doubts_last_row: bool = False) -> System:
        """A batch with its targets.

        With `doubts_last_row`, a shift at a series' very last row is an outlier in every other set, since
        nothing can tell the two apart.
        """
        dynamics, rows = self.covariances(batch, sets)
        device = sets.hyper.device
        if doubts_last_row:
            is_last = batch.rows == self.panel.lasts[batch.series]
            is_doubted = torch.from_numpy(is_last & self.panel.is_shift[batch.rows]).to(device)[..., None]
            rows.noise[..., ::2].masked_fill_(is_doubted, math.inf)
            rows.jump[..., ::2].masked_fill_(is_doubted, 0)

        offset = torch.from_numpy(self.offset(batch, rows.design.cpu().numpy())).to(device)[..., None]
        warp, centre, unit = self.warp(batch.series, device)
        y = torch.from_numpy(batch.y).to(device)[..., None]

        def standardised(warped: Tensor) -> Tensor:
            latent = ((warped - centre) / unit).gather(2, sets.warp.expand(len(y), -1, -1))
            return ((latent - offset) / sets.scale)[:, :, None]

        if not self.scales.is_censored[batch.series[0]]:
            return System(dynamics, rows._replace(y=standardised(warp.latent(y))), offset, None)
        lower, upper = map(standardised, warp.cell(y))
        return System(dynamics, rows._replace(y=lower - _EXACT), offset, upper + _EXACT)
