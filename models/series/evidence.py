"""How probable each series is under many sets of hyperparameters."""

import math
from collections import defaultdict
from typing import NamedTuple, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyrobcnn.models.series import censoring, kalman, prior
from pyrobcnn.models.series.panel import Batch
from pyrobcnn.models.series.scales import NUM_WARPS
from pyrobcnn.models.series.state_space import Particles, Sets, StateSpace

MOST_ROWS = 1000  # that the hyperparameters of a long series are learned from
_MOST_PADDED = 32  # series in a team, up to which teams of about one size are padded to run together


class Evidence(NamedTuple):
    """For G series under W warps and B sets of hyperparameters, with the scale integrated out.

    Given those, the square of the scale is `squares` over a chi-squared with `degrees` of freedom.
    """

    log_evidence: Tensor  # [G, W, B], less a constant for each series
    squares: Tensor  # [G, W, B]
    degrees: Tensor  # [G]


def affordable_rows(total: int) -> NDArray:
    """How far each chosen row lies before the last: all of them, or the end and three earlier stretches."""
    if total <= MOST_ROWS:
        return np.arange(total)
    latest = MOST_ROWS // 2
    stretch = MOST_ROWS // 6
    starts = np.linspace(total - stretch, latest - stretch, 3, endpoint=False).astype(int)
    return np.union1d(np.arange(latest), starts[:, None] + np.arange(stretch))


def evidence(space: StateSpace, series: NDArray, bank: Tensor) -> Evidence:
    """Score G series, all censored or all not, under each of B sets of hyperparameters, [B, H].

    The results are on the bank's device.
    """
    among = affordable_rows(int(space.panel.lengths.max()))
    degrees, guess = torch.from_numpy(space.population.scale[series]).to(bank).unbind(1)
    shape = (len(series), NUM_WARPS, len(bank))
    if space.scales.is_censored[series[0]]:
        log_masses = _log_masses(space, series, bank, among)
        return Evidence(log_masses[:, None].expand(shape), degrees[:, None, None].expand(shape), degrees)

    batch = space.panel.batch(series, space.columns.time, direction=-1, among=among)
    squares, log_determinant = _sums_of_squares(space, batch, bank)
    log_slopes, count, num_diffuse = _counts(space, batch, bank.device)
    log_step = prior.step_variance(bank).log()
    squares = squares + (degrees * guess**2)[:, None, None] / log_step.exp()
    log_determinant = log_determinant + (degrees - num_diffuse)[:, None] * log_step
    degrees = degrees + count - num_diffuse
    log_evidence = (
        -(degrees[:, None, None] * squares.log() + log_determinant[:, None]) / 2 + log_slopes[..., None]
    )
    return Evidence(log_evidence, squares, degrees)


def log_likelihood(space: StateSpace, particles: Particles, device: torch.device) -> Tensor:
    """Of all the rows, under each of P particles, [P]. The first level and each shift have a flat prior."""
    everyone = np.arange(len(space.panel.lengths))
    total = torch.zeros(particles.scale.shape[1], dtype=torch.float64, device=device)
    for series in space.groups(everyone, space.panel.lengths, len(total), device):
        sets = particles.of(series, device)
        batch = space.panel.batch(series, space.columns.time)
        dynamics, rows, _, upper = space.system(batch, sets)
        if upper is not None:
            _, log_mass = censoring.filtered(dynamics, rows, upper)
        else:
            counted = torch.from_numpy(batch.weights > 0).to(total)[..., None]
            squares, log_determinant = (
                sums[:, 0] for sums in kalman.sums_of_squares(dynamics, rows, counted)
            )
            log_slopes, count, num_diffuse = _counts(space, batch, device)
            log_determinant -= num_diffuse[:, None] * prior.diffuse_variance(sets.hyper).log()
            log_normaliser = (count - num_diffuse)[:, None] * (2 * math.pi * sets.scale**2).log()
            log_mass = log_slopes.gather(1, sets.warp) - (squares + log_determinant + log_normaliser) / 2
        total += log_mass.sum(0)
    return total


def _counts(space: StateSpace, batch: Batch, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Each warp's log Jacobian, [L, W]; the observed rows, [L]; and how many of those only fix a level."""
    is_seen = torch.from_numpy(batch.weights > 0).to(device)
    count = is_seen.sum(0).double()
    num_levels = 1 + (np.diff(batch.epochs, axis=0) != 0).sum(0)
    num_diffuse = torch.from_numpy(num_levels).to(count).minimum(count)
    warp, _, unit = space.warp(batch.series, device)
    log_slopes = (warp.slope(torch.from_numpy(batch.y).to(device)[..., None]) / unit).log()
    mean_log_slope = (log_slopes * is_seen[..., None]).sum(0) / count.clamp_min(1)[:, None]
    return (count - num_diffuse)[:, None] * mean_log_slope, count, num_diffuse


def _shared_sets(bank: Tensor, count: int) -> Sets:
    ones = bank.new_ones(count, len(bank))
    return Sets(bank.expand(count, -1, -1), ones, torch.zeros_like(ones, dtype=torch.long))


def _log_masses(space: StateSpace, series: NDArray, bank: Tensor, among: NDArray) -> Tensor:
    found = bank.new_empty(len(series), len(bank))
    lengths = space.panel.lengths[series].clip(max=len(among))
    for some in space.groups(series, lengths, len(bank), bank.device):
        batch = space.panel.batch(series[some], space.columns.time, among=among)
        dynamics, rows, _, upper = space.system(batch, _shared_sets(bank, len(some)))
        _, found[some] = censoring.filtered(dynamics, rows, cast(Tensor, upper))
    return found


def _sums_of_squares(space: StateSpace, batch: Batch, bank: Tensor) -> tuple[Tensor, Tensor]:
    """yᵀK⁻¹y under each warp, [L, W, B], and log det K, [L, B], for a batch that runs back in time."""
    design = space.design(batch)
    warp, centre, unit = space.warp(batch.series, bank.device)
    y = torch.from_numpy(batch.y).to(bank)[..., None]
    latents = (warp.latent(y) - centre) / unit - torch.from_numpy(space.offset(batch, design)).to(bank)[
        ..., None
    ]
    counted = torch.from_numpy(batch.weights > 0).to(bank)[..., None].expand_as(latents)
    lengths = (batch.rows >= 0).sum(0)

    squares = bank.new_empty(len(lengths), NUM_WARPS, len(bank))
    log_determinant = bank.new_empty(len(lengths), len(bank))
    for teams in _teams(space, batch, design):
        width = min(teams.shape[1] * NUM_WARPS, len(design))
        for some in space.groups(
            batch.series[teams[:, 0]], lengths[teams[:, 0]], len(bank), bank.device, width
        ):
            members = teams[some]
            first = members[:, 0]
            rows = slice(lengths[first].max())
            leaders = Batch(batch.series[first], *(column[rows, first] for column in batch[1:]))
            dynamics, observations = space.covariances(leaders, _shared_sets(bank, len(first)))
            observations = observations._replace(y=latents[rows, members].flatten(2)[..., None])
            sums = kalman.sums_of_squares(dynamics, observations, counted[rows, members].flatten(2))
            squares[members.ravel()] = sums[0].reshape(-1, *squares.shape[1:])
            log_determinant[members.ravel()] = sums[1][:, ::NUM_WARPS].flatten(0, 1)
    return squares, log_determinant


def _teams(space: StateSpace, batch: Batch, design: NDArray) -> list[NDArray]:
    """Series that can share a run of the filter, the longest first, in arrays of [teams, members].

    Going back from their last rows they have the same gaps, weights, shifts and inputs, until the shorter
    ends. The prior is the same at every date, but for the calendar's months and the special days.
    """
    structure = space.structure
    num_waves = structure.width - structure.num_effects
    time = batch.x[..., space.columns.time] * any(season.days_a_step for season in structure.seasons)
    traits = [
        space.ahead(batch.x, batch.series).round(1),
        batch.weights,
        batch.epochs[0] - batch.epochs,
        time,
    ]
    traits = np.dstack([*traits, design[..., prior.NUM_TREND_STATES + num_waves :]]) + 0.0
    lengths = (batch.rows >= 0).sum(0)
    signatures = [traits[:length, index].tobytes() for index, length in enumerate(lengths)]
    for index in np.flatnonzero(np.isfinite(space.scales.level_spread[batch.series])).tolist():
        signatures[index] = f"alone {index}.".encode()

    teams: list[list[int]] = []
    for index in sorted(range(len(signatures)), key=signatures.__getitem__, reverse=True):
        if teams and signatures[teams[-1][0]].startswith(signatures[index]):
            teams[-1].append(index)
        else:
            teams.append([index])
    by_size = defaultdict(list)
    for team in teams:
        size = 2 ** math.ceil(math.log2(len(team))) if len(team) <= _MOST_PADDED else len(team)
        by_size[size].append(team + team[-1:] * (size - len(team)))
    return [np.array(alike) for alike in by_size.values()]
