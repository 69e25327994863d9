"""The Kalman filter and smoother of a trend with decaying components, for many hyperparameters at once.

A state is a level, its slope, and S − 2 values that each decay towards zero at their own rate. A row
observes `design · state`. B counts the sets of hyperparameters, and is each array's last dimension. The
loops are NumPy's, whose calls on such small arrays cost a third of torch's.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Dynamics(NamedTuple):
    variance: NDArray  # [S, B], at the first row. The decaying values keep it
    rate: NDArray  # [S, B], of decay. It is 0 for the level and the slope
    level: NDArray  # [B], the variance that the level gains in a unit of time
    slope: NDArray  # [B], and that the slope gains


class Rows(NamedTuple):
    time: NDArray  # [N], in order
    design: NDArray  # [N, S]
    y: NDArray  # [N], with NaN for a row that is only asked about
    noise: NDArray  # [N, B], a variance


class State(NamedTuple):
    mean: NDArray  # [S, B]
    covariance: NDArray  # [S, S, B]


class _Step(NamedTuple):
    """Of f at one row, given the rows before it."""

    mean: NDArray  # [B]
    variance: NDArray  # [B]
    with_state: NDArray  # [S, B], a covariance


def log_evidence(dynamics: Dynamics, rows: Rows) -> NDArray:
    """[B]."""
    steps = ((step.mean, step.variance) for step in _filter(dynamics, rows, _first(dynamics)))
    mean, variance = map(np.stack, zip(*steps, strict=True))
    total = variance + rows.noise
    return -0.5 * (np.log(2 * math.pi * total) + (rows.y[:, None] - mean) ** 2 / total).sum(0)


def last_state(dynamics: Dynamics, rows: Rows) -> State:
    state = _first(dynamics)
    for _ in _filter(dynamics, rows, state):
        pass
    return state


def forecast(dynamics: Dynamics, state: State, ahead: NDArray, design: NDArray) -> tuple[NDArray, NDArray]:
    """The mean and variance of f, each [M, B], at those times after the state's."""
    ahead = ahead[:, None]
    decay = np.exp(-ahead[:, None] * dynamics.rate)
    reach = design[:, :, None] * decay
    reach[:, 1] = ahead
    kept = (reach.T * (state.covariance.T @ reach.T)).sum(1).T
    fresh = (design[:, :, None] ** 2 * dynamics.variance * (1 - decay**2)).sum(1)
    return (reach * state.mean).sum(1), kept + fresh + dynamics.level * ahead + dynamics.slope * ahead**3 / 3


def smoothed(dynamics: Dynamics, rows: Rows) -> tuple[NDArray, NDArray]:
    """The mean and variance of f, each [M, B], at the rows that are asked about, given all the others.

    This is Bryson and Frazier's smoother, which inverts nothing and keeps no covariance of a state.
    """
    steps, found = list(_filter(dynamics, rows, _first(dynamics))), []
    pull, information = (np.zeros_like(part) for part in _first(dynamics))
    for row in range(len(steps) - 1, int(np.isnan(rows.y).argmax()) - 1, -1):
        (mean, variance, with_state), h = steps[row], rows.design[row, :, None]
        informed = np.einsum("ijb,jb->ib", information, with_state)
        shift, explained = (with_state * pull).sum(0), (with_state * informed).sum(0)
        if math.isnan(rows.y[row]):
            found.append((mean + shift, variance - explained))
        else:
            total = variance + rows.noise[row]
            pull += h * (rows.y[row] - mean - shift) / total
            half = h[:, None] * (h * (total + explained) / (2 * total**2) - informed / total)
            information += half + half.swapaxes(0, 1)
        elapsed = rows.time[row] - rows.time[max(row - 1, 0)]
        _carry(pull, information, np.exp(-elapsed * dynamics.rate), elapsed, source=0, target=1)
    means, variances = map(np.stack, zip(*reversed(found), strict=True))
    return means, variances


def _first(dynamics: Dynamics) -> State:
    return State(
        np.zeros_like(dynamics.variance), np.eye(len(dynamics.variance))[:, :, None] * dynamics.variance
    )


def _filter(dynamics: Dynamics, rows: Rows, state: State) -> Iterator[_Step]:
    """Updates `state` in place."""
    (mean, covariance), size, before = state, len(state.mean), math.nan
    flat = covariance.reshape(size * size, -1)
    for elapsed, h, y, noise in zip(
        np.diff(rows.time, prepend=rows.time[0]).tolist(), *rows[1:], strict=True
    ):
        if elapsed != before:
            decay, before = np.exp(-elapsed * dynamics.rate), elapsed
            fresh, across = dynamics.variance * (1 - decay**2), dynamics.slope * elapsed**2 / 2
            fresh[0], fresh[1] = elapsed * (dynamics.level + across * 2 / 3), elapsed * dynamics.slope
        _carry(mean, covariance, decay, elapsed, source=1, target=0)
        flat[:: size + 1] += fresh
        flat[1] += across
        flat[size] += across

        with_state = (h @ covariance.reshape(size, -1)).reshape(size, -1)
        step = _Step(h @ mean, np.maximum(h @ with_state, 0), with_state)
        yield step
        if not math.isnan(y):
            root = (step.variance + noise) ** -0.5
            scaled = with_state * root
            mean += scaled * ((y - step.mean) * root)
            covariance -= scaled[:, None] * scaled


def _carry(
    vector: NDArray, matrix: NDArray, decay: NDArray, elapsed: float, source: int, target: int
) -> None:
    """v ← A v and M ← A M Aᵀ, where A decays each value and adds `elapsed` times one of them to another."""
    vector *= decay
    vector[target] += elapsed * vector[source]
    matrix *= decay[:, None] * decay
    matrix[target] += elapsed * matrix[source]
    matrix[:, target] += elapsed * matrix[:, source]
