"""The Kalman filter and smoother of a trend with decaying components, for many series at once.

A state z is a level, its slope, and S − 2 values that each decay towards zero at their own rate:

    z′ = A z + N(0, Q)        y = h · z + N(0, noise)

L counts the series that run side by side, N their rows, and B the sets of hyperparameters. The covariances do
not depend on y, so each of the L takes R vectors of targets, at a small cost for each.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

LEVEL = 0
SLOPE = 1
_NUGGET = 1e-12  # the variance with which a path is observed, as it is drawn


class Observations(NamedTuple):
    """N rows of each of L series, in order of time. Rows of infinite noise pad the shorter ones."""

    elapsed: NDArray  # [N, L], since the row before
    jump: Tensor  # [N, L, B], the variance that the level gains besides, just before the row
    design: Tensor  # h, [N, L, S]
    y: Tensor  # [N, L, R, B or 1]
    noise: Tensor  # [N, L, B], a variance. It is infinite for a row that is not observed


class State(NamedTuple):
    """A Gaussian over the state."""

    mean: Tensor  # [L, S, R, B]
    covariance: Tensor  # [L, S, S, B]


class Transition(NamedTuple):
    """A and Q over some time. Both are diagonal, but for the one entry that ties the level to the slope."""

    decay: Tensor  # the diagonal of A, [L, S, B]
    reach: Tensor  # A[level, slope], [L, B]
    innovation: Tensor  # the diagonal of Q, [L, S, B]
    coupling: Tensor  # Q[level, slope], [L, B]

    def apply(self, values: Tensor) -> None:
        """values ← A values, for values of shape [L, S, any, B]."""
        values[:, LEVEL].addcmul_(self.reach[:, None], values[:, SLOPE])
        values *= self.decay[:, :, None]

    def apply_transposed(self, values: Tensor) -> None:
        """values ← Aᵀ values."""
        values *= self.decay[:, :, None]
        values[:, SLOPE].addcmul_(self.reach[:, None], values[:, LEVEL])


class Dynamics(NamedTuple):
    """The prior over paths of the state."""

    variance: Tensor  # [L, S, B], at the first row. The decaying values keep it
    rate: Tensor  # [L, S, B], of decay. It is 0 for the level, and damps the slope
    level: Tensor  # [L, B], the variance that the level gains in a unit of time
    slope: Tensor  # [L, B], and that the slope gains

    def initial_state(self) -> State:
        """The prior at the first row."""
        covariance = torch.diag_embed(self.variance.transpose(1, 2), dim1=1, dim2=2)
        return State(torch.zeros_like(self.variance)[:, :, None], covariance)

    def transitions(self, elapsed: NDArray) -> Iterator[Transition]:
        """The transition over each of those times, [N, L]. Evenly spaced rows share one."""
        is_new = np.append(True, (elapsed[1:] != elapsed[:-1]).any(1))
        times = torch.from_numpy(elapsed.copy()).to(self.level)
        for row, changes in enumerate(is_new.tolist()):
            if changes:
                transition = self._transition(times[row, :, None])
            yield transition

    def _transition(self, t: Tensor) -> Transition:
        decay = torch.exp(-t[:, None] * self.rate)
        innovation = self.variance * (1 - decay**2)

        # The slope is an Ornstein–Uhlenbeck process, and the level its integral.
        x = (t * self.rate[:, SLOPE]).clamp_min(1e-30)
        mean_decay = -torch.expm1(-x) / x
        mean_square_decay = -torch.expm1(-2 * x) / (2 * x)
        integral = torch.where(x < 1e-3, 1 / 3 - x / 4, (1 - 2 * mean_decay + mean_square_decay) / x**2)
        innovation[:, LEVEL] = self.level * t + self.slope * t**3 * integral
        innovation[:, SLOPE] = self.slope * t * mean_square_decay
        reach = t * mean_decay
        return Transition(decay, reach, innovation, coupling=self.slope * reach**2 / 2)


class Step(NamedTuple):
    """The distribution of f at one row, given the rows before it."""

    mean: Tensor  # [L, R, B]
    variance: Tensor  # [L, B]
    with_state: Tensor  # [L, S, B], a covariance


class Filter:
    """The Kalman filter. `steps` predicts each row in turn, and `update` conditions on that row.

    Args:
        dynamics: The prior.
        rows: What to run over.
        start: The state before the first row. The default is the prior's.
    """

    def __init__(self, dynamics: Dynamics, rows: Observations, start: State | None = None) -> None:
        mean, covariance = start or dynamics.initial_state()
        mean = mean.expand(-1, -1, rows.y.shape[2], -1)
        self.dynamics = dynamics
        self.rows = rows
        self.state = State(
            *(part.clone(memory_format=torch.contiguous_format) for part in (mean, covariance))
        )

    def steps(self) -> Iterator[Step]:
        """mean ← A mean and covariance ← A covariance Aᵀ + Q for each row, and then f at that row."""
        mean, covariance = self.state
        transposed = covariance.transpose(1, 2)
        diagonal = covariance.diagonal(dim1=1, dim2=2).transpose(1, 2)
        of_level = covariance[:, LEVEL, LEVEL]
        couplings = covariance[:, LEVEL, SLOPE], covariance[:, SLOPE, LEVEL]
        flat_mean = mean.flatten(2)
        flat_covariance = covariance.flatten(2)
        transitions = self.dynamics.transitions(self.rows.elapsed)
        for transition, jump, h in zip(
            transitions, self.rows.jump, self.rows.design[:, :, None], strict=True
        ):
            transition.apply(mean)
            transition.apply(covariance)
            transition.apply(transposed)
            diagonal += transition.innovation
            of_level += jump
            for coupling in couplings:
                coupling += transition.coupling

            with_state = h.bmm(flat_covariance).view(diagonal.shape)
            variance = h.bmm(with_state)[:, 0].clamp_min(0)
            yield Step(h.bmm(flat_mean).view(len(h), *mean.shape[2:]), variance, with_state)

    def update(self, step: Step, y: Tensor, noise: Tensor | float) -> Tensor:
        """Condition on y, [L, R, B or 1], at the row of that step. Returns the standardised innovation."""
        root = (step.variance + noise).rsqrt()[:, None]
        innovation = (y - step.mean) * root
        scaled = (step.with_state * root)[:, :, None]  # the gain, times the innovation's standard deviation
        self.state.mean.addcmul_(scaled, innovation[:, None])
        self.state.covariance.addcmul_(scaled, scaled.transpose(1, 2), value=-1)
        return innovation

    def run(self) -> Iterator[tuple[Step, Tensor]]:
        """Condition on each row in turn, and give its step and its standardised innovation."""
        for step, y, noise in zip(self.steps(), self.rows.y, self.rows.noise, strict=True):
            yield step, self.update(step, y, noise)


class Smoothed(NamedTuple):
    """What all the rows say about each one. Each tensor is [N, L, R, B]."""

    mean: Tensor  # of f
    variance: Tensor
    innovation: Tensor  # standardised, given the rows before
    outlier: Tensor  # the z-score of an error in that row alone
    shift: Tensor  # and of a lasting change of level that begins there


def sums_of_squares(dynamics: Dynamics, rows: Observations, counted: Tensor) -> tuple[Tensor, Tensor]:
    """The two terms of the log marginal likelihood: yᵀK⁻¹y and log det K, each [L, R, B].

    `counted`, [N, L, R], is 1 at the observed rows that each vector of targets has, and 0 at the others.
    """
    num_rows, count, num_targets = counted.shape
    targets = rows.y[..., 0].permute(1, 2, 0).contiguous()
    by_products = num_targets > num_rows and rows.y.shape[3] == 1
    if by_products:  # innovations are linear in y, so those of the N unit vectors give all the others
        identity = torch.eye(num_rows, dtype=counted.dtype, device=counted.device)
        rows = rows._replace(y=identity[:, None, :, None].expand(-1, count, -1, -1))

    squares = rows.noise.new_zeros(count, num_targets, rows.noise.shape[2])
    variances = []
    for row, (step, innovation) in enumerate(Filter(dynamics, rows).run()):
        weight = counted[row, :, :, None]
        if by_products:
            innovation = (weight * targets[:, :, : row + 1]) @ innovation[:, : row + 1]
        else:
            innovation = weight * innovation
        squares.addcmul_(innovation, innovation)
        variances.append(step.variance)
    logs = (torch.stack(variances) + rows.noise).log().nan_to_num(math.nan, posinf=0)
    return squares, torch.einsum("nlr,nlb->lrb", counted, logs)


def last_state(dynamics: Dynamics, rows: Observations) -> State:
    """The state at the last row, given them all."""
    kalman = Filter(dynamics, rows)
    for _ in kalman.run():
        pass
    return kalman.state


def forecast(dynamics: Dynamics, rows: Observations, start: State) -> tuple[Tensor, Tensor]:
    """The mean and variance of f, each [N, L, B], at rows that follow that state and are not observed."""
    steps = [(step.mean[:, 0], step.variance) for step in Filter(dynamics, rows, start).steps()]
    mean, variance = map(torch.stack, zip(*steps, strict=True))
    return mean, variance


def smoothed(dynamics: Dynamics, rows: Observations) -> Smoothed:
    """Bryson and Frazier's smoother, which inverts nothing and keeps no covariance of a state."""
    kalman = Filter(dynamics, rows)
    steps = list(kalman.run())
    adjoint = torch.zeros_like(kalman.state.mean)
    information = torch.zeros_like(kalman.state.covariance)
    backwards = dynamics.transitions(rows.elapsed[::-1])
    found = []
    for row, transition in zip(reversed(range(len(steps))), backwards, strict=True):
        (mean, variance, with_state), innovation = steps.pop()
        informed = (information * with_state[:, None]).sum(2)
        shift = (with_state[:, :, None] * adjoint).sum(1)
        explained = (with_state * informed).sum(1, keepdim=True)

        h = rows.design[row, :, :, None]
        precision = 1 / (variance + rows.noise[row])[:, None]
        score = innovation * precision.sqrt() - precision * shift  # of y: its entry of K⁻¹y
        curvature = precision + precision**2 * explained  # and of the diagonal of K⁻¹
        adjoint.addcmul_(h[..., None], score[:, None])
        half = h[:, :, None] * (h * curvature / 2 - informed * precision)[:, None]
        information += half + half.transpose(1, 2)

        outlier = score / curvature.clamp_min(1e-5).sqrt()
        of_level = adjoint[:, LEVEL] / information[:, LEVEL, LEVEL, None].clamp_min(1e-5).sqrt()
        prior = variance[:, None]
        kept = 1 - prior * precision
        found.append(
            (mean + shift + prior * score, kept * (prior - kept * explained), innovation, outlier, of_level)
        )
        transition.apply_transposed(adjoint)
        transition.apply_transposed(information)
        transition.apply_transposed(information.transpose(1, 2))
    return Smoothed(*map(torch.stack, zip(*reversed(found), strict=True)))


def simulate(dynamics: Dynamics, rows: Observations, standard: Tensor, start: State | None = None) -> Tensor:
    """R paths of f, [N, L, R, B], from as many standard normals. Each value is drawn given those before."""
    kalman = Filter(dynamics, rows._replace(y=standard), start)
    path = []
    for step, normal in zip(kalman.steps(), standard, strict=True):
        path.append(step.mean + step.variance.sqrt()[:, None] * normal)
        kalman.update(step, path[-1], _NUGGET)
    return torch.stack(path)


def simulate_smoothed(dynamics: Dynamics, rows: Observations, standard: Tensor) -> Tensor:
    """The same, given the observed rows.

    By Matheron's rule, each is a path of the prior, plus the smoothed mean of what that path leaves of y.
    """
    prior = simulate(dynamics, rows, standard)
    errors = rows.noise.nan_to_num(posinf=0).sqrt()[:, :, None] * torch.randn_like(prior)
    return prior + smoothed(dynamics, rows._replace(y=rows.y - prior - errors)).mean
