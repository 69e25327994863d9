"""The Kalman filter and smoother of a trend with decaying components, for many hyperparameters at once.

A state z is a level, its slope, and S − 2 values that each decay towards zero at their own rate:

    z′ = A z + N(0, Q)        y = h · z + N(0, noise)

B counts the sets of hyperparameters, and is each array's last dimension. The loops are NumPy's, whose calls
on such small arrays cost a third of torch's.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

LEVEL = 0
SLOPE = 1


class Observations(NamedTuple):
    """N rows, in order of time."""

    time: NDArray  # [N]
    design: NDArray  # h, [N, S]
    y: NDArray  # [N, 1 or B], with NaN for a row that is only asked about
    noise: NDArray  # [N, B], a variance


class State(NamedTuple):
    """A Gaussian over the state."""

    mean: NDArray  # [S, B]
    covariance: NDArray  # [S, S, B]


class Transition(NamedTuple):
    """A and Q over some time. Both are diagonal, but for the one entry that ties the level to the slope."""

    decay: NDArray  # the diagonal of A, [S, B]
    elapsed: float  # A[level, slope]
    innovation: NDArray  # the diagonal of Q, [S, B]
    coupling: NDArray  # Q[level, slope], [B]

    def apply(self, values: NDArray, *, transposed: bool = False) -> None:
        """values ← A values, or Aᵀ values, along the first of the dimensions [S, ..., B]."""
        source, target = (LEVEL, SLOPE) if transposed else (SLOPE, LEVEL)
        values *= self.decay if values.ndim == 2 else self.decay[:, None]
        values[target] += self.elapsed * values[source]

    def conjugate(self, matrix: NDArray, *, transposed: bool = False) -> None:
        """matrix ← A matrix Aᵀ, or Aᵀ matrix A."""
        self.apply(matrix, transposed=transposed)
        self.apply(matrix.swapaxes(0, 1), transposed=transposed)

    def predict(self, state: State) -> None:
        """mean ← A mean, and covariance ← A covariance Aᵀ + Q."""
        self.apply(state.mean)
        self.conjugate(state.covariance)
        np.einsum("iib->ib", state.covariance)[:] += self.innovation
        state.covariance[LEVEL, SLOPE] += self.coupling
        state.covariance[SLOPE, LEVEL] += self.coupling

    def simulate(self, z: NDArray, rng: np.random.Generator) -> None:
        """z ← A z + N(0, Q). The level's innovation is drawn given the slope's."""
        self.apply(z)
        gain = self.elapsed / 2  # Q[level, slope] / Q[slope, slope]
        variance = self.innovation.copy()
        variance[LEVEL] -= gain * self.coupling
        innovation = np.sqrt(variance.clip(0)) * rng.standard_normal(z.shape)
        innovation[LEVEL] += gain * innovation[SLOPE]
        z += innovation


class Dynamics(NamedTuple):
    """The prior over paths of the state."""

    variance: NDArray  # [S, B], at the first row. The decaying values keep it
    rate: NDArray  # [S, B], of decay. It is 0 for the level and the slope
    level: NDArray  # [B], the variance that the level gains in a unit of time
    slope: NDArray  # [B], and that the slope gains

    def initial_state(self) -> State:
        """The prior at the first row."""
        identity = np.eye(len(self.variance))[:, :, None]
        return State(np.zeros_like(self.variance), identity * self.variance)

    def transitions(self, time: NDArray, start: float) -> Iterator[Transition]:
        """The transition to each of those times from the one before, and to the first from `start`."""
        transition = None
        for elapsed in np.diff(time, prepend=start).tolist():
            if transition is None or elapsed != transition.elapsed:
                transition = self._transition(elapsed)
            yield transition

    def _transition(self, elapsed: float) -> Transition:
        decay = np.exp(-elapsed * self.rate)
        innovation = self.variance * (1 - decay**2)
        innovation[LEVEL] = self.level * elapsed + self.slope * elapsed**3 / 3
        innovation[SLOPE] = self.slope * elapsed
        return Transition(decay, elapsed, innovation, coupling=self.slope * elapsed**2 / 2)


class _Step(NamedTuple):
    """The distribution of f at one row, given the rows before it."""

    mean: NDArray  # [B]
    variance: NDArray  # [B]
    with_state: NDArray  # [S, B], a covariance


def log_evidence(dynamics: Dynamics, rows: Observations) -> NDArray:
    """The log marginal likelihood of the rows, for each of B sets of hyperparameters."""
    steps = [(step.mean, step.variance) for step in _filter(dynamics, rows, dynamics.initial_state())]
    mean, variance = map(np.stack, zip(*steps, strict=True))
    total = variance + rows.noise
    return -0.5 * (np.log(2 * math.pi * total) + (rows.y - mean) ** 2 / total).sum(0)


def last_state(dynamics: Dynamics, rows: Observations) -> State:
    """The state at the last row, given them all."""
    state = dynamics.initial_state()
    for _ in _filter(dynamics, rows, state):
        pass
    return state


def forecast(dynamics: Dynamics, state: State, ahead: NDArray, design: NDArray) -> tuple[NDArray, NDArray]:
    """The mean and variance of f, each [M, B], at M times `ahead` of the state's."""
    ahead = ahead[:, None]
    decay = np.exp(-ahead[:, None] * dynamics.rate)
    reach = design[:, :, None] * decay  # hᵀA, [M, S, B]
    reach[:, SLOPE] = ahead
    inherited = (reach.T * (state.covariance.T @ reach.T)).sum(1).T
    of_decaying = (design[:, :, None] ** 2 * dynamics.variance * (1 - decay**2)).sum(1)
    of_trend = dynamics.level * ahead + dynamics.slope * ahead**3 / 3
    return (reach * state.mean).sum(1), inherited + of_decaying + of_trend


def smoothed(dynamics: Dynamics, rows: Observations) -> tuple[NDArray, NDArray]:
    """The mean and variance of f, each [M, B], at the M rows that are asked about, given all the others.

    This is Bryson and Frazier's smoother, which inverts nothing and keeps no covariance of a state.
    """
    steps = list(_filter(dynamics, rows, dynamics.initial_state()))
    is_asked = np.isnan(rows.y[:, 0])
    backwards = dynamics.transitions(-rows.time[::-1], -rows.time[-1])
    prior = dynamics.initial_state()
    adjoint = np.zeros_like(prior.mean)
    information = np.zeros_like(prior.covariance)
    found = []
    for row, transition in zip(range(len(steps) - 1, is_asked.argmax() - 1, -1), backwards, strict=False):
        transition.apply(adjoint, transposed=True)
        transition.conjugate(information, transposed=True)
        mean, variance, with_state = steps[row]
        informed = np.einsum("ijb,jb->ib", information, with_state)
        shift = (with_state * adjoint).sum(0)
        explained = (with_state * informed).sum(0)
        if is_asked[row]:
            found.append((mean + shift, variance - explained))
            continue
        h = rows.design[row, :, None]
        total = variance + rows.noise[row]
        adjoint += h * (rows.y[row] - mean - shift) / total
        half = h[:, None] * (h * (total + explained) / (2 * total**2) - informed / total)
        information += half + half.swapaxes(0, 1)
    means, variances = map(np.stack, zip(*reversed(found), strict=True))
    return means, variances


def simulate(
    dynamics: Dynamics, state: State, ahead: NDArray, design: NDArray, rng: np.random.Generator
) -> NDArray:
    """One path of f for each of the B sets, [M, B], at M increasing times `ahead` of the state's."""
    variances, directions = np.linalg.eigh(state.covariance.T)
    standard = rng.standard_normal(variances.shape)
    z = state.mean + np.einsum("bij,bj->ib", directions, np.sqrt(variances.clip(0)) * standard)
    path = []
    for transition, h in zip(dynamics.transitions(ahead, 0.0), design, strict=True):
        transition.simulate(z, rng)
        path.append(h @ z)
    return np.stack(path)


def simulate_smoothed(dynamics: Dynamics, rows: Observations, rng: np.random.Generator) -> NDArray:
    """One path of f for each of the B sets, [M, B], at the M rows that are asked about, given all the others.

    By Matheron's rule, it is a path of the prior, plus the smoothed mean of what that path leaves of y.
    """
    prior = simulate(dynamics, dynamics.initial_state(), rows.time - rows.time[0], rows.design, rng)
    residuals = rows.y - prior - np.sqrt(rows.noise) * rng.standard_normal(prior.shape)
    correction, _ = smoothed(dynamics, rows._replace(y=residuals))
    return prior[np.isnan(rows.y[:, 0])] + correction


def _filter(dynamics: Dynamics, rows: Observations, state: State) -> Iterator[_Step]:
    """Run the Kalman filter over the rows. It updates `state` in place."""
    mean, covariance = state
    size = len(mean)
    for transition, h, y, noise in zip(dynamics.transitions(rows.time, rows.time[0]), *rows[1:], strict=True):
        transition.predict(state)
        with_state = (h @ covariance.reshape(size, -1)).reshape(size, -1)
        step = _Step(h @ mean, np.maximum(h @ with_state, 0), with_state)
        yield step
        if not math.isnan(y[0]):
            root = (step.variance + noise) ** -0.5
            scaled = with_state * root  # the gain, times the innovation's standard deviation
            mean += scaled * ((y - step.mean) * root)
            covariance -= scaled[:, None] * scaled
