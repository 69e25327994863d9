"""A GP of trend and season, whose variance keeps growing with the horizon."""

from collections.abc import Sequence

import numpy as np
import pyro
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyrobcnn import checks, rows
from pyrobcnn.footprint import Footprint
from pyrobcnn.latent import Marginals
from pyrobcnn.likelihoods.inferred_noise import InferredNoiseLikelihood
from pyrobcnn.models.base import Model
from pyrobcnn.models.gp.base import NOISE_FLOOR
from pyrobcnn.models.priors import IsotropicNormal
from pyrobcnn.models.series import kalman
from pyrobcnn.models.series.seasons import Season
from pyrobcnn.rows import Inputs
from pyrobcnn.seeding import fresh_seed
from pyrobcnn.sites import add_term, outer_plates, record

_TILTS = 3  # earlier times at which the noise has a level of its own
_SHARED = 6 + _TILTS  # hyperparameters, before the three of each season


class SeriesGP(Model):
    """f is a drifting level and slope, a short memory, slowly changing seasons, and a line in other inputs.

    The site "hyper" holds the hyperparameters, each as a standard normal. Given those, f is Gaussian,
    and a Kalman filter gives its posterior and the evidence in O(N).
    Inputs and targets are standardised. `time` is the column of time, and `step` its usual spacing.
    """

    holds_rows = True

    def __init__(
        self, num_inputs: int, *, time: int, step: float, seasons: Sequence[tuple[float, list[int]]]
    ) -> None:
        super().__init__(InferredNoiseLikelihood(), None)
        self.num_inputs = checks.count("num_inputs", num_inputs)
        self.time = time
        self.step = checks.positive("step", step)
        self.seasons = [Season(*season) for season in seasons]
        self.num_states = 2 + num_inputs + 2 * sum(len(season.harmonics) for season in self.seasons)
        self.expects_novelty = num_inputs == 1
        self.double()

    def start(self, x: Inputs, y: Tensor, weights: Tensor | None = None) -> None:
        """Keep the training rows, on which every prediction rests."""
        x = rows.single(x, "A series")
        y = y.flatten()
        order = x[:, self.time].argsort(stable=True)
        if weights is None:
            weights = torch.ones_like(y)
        self.set_extra_state({"x": x[order], "y": y[order], "weights": weights[order]})

    def get_extra_state(self) -> dict[str, Tensor]:
        """The training rows, which are saved with the model."""
        if not hasattr(self, "x"):
            return {}
        return {name: torch.from_numpy(getattr(self, name)) for name in ("x", "y", "weights")}

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        self.x = state["x"].double().cpu().numpy()
        self.y = state["y"].double().cpu().numpy()
        self.weights = state["weights"].double().cpu().numpy()
        self.ends = self._time(self.x[[0, -1]])

    def forward(self, x: Inputs, y: Tensor | None = None, weights: Tensor | None = None) -> None:
        """Given y, it scores the rows that `start` was given."""
        hyper = pyro.sample("hyper", IsotropicNormal(1.0, self.anchor.expand(self.latents()["hyper"])))
        sets = hyper.detach().reshape(-1, hyper.shape[-1])
        if y is not None:
            return add_term("y", self.log_evidence(sets).reshape(hyper.shape[:-1]))
        with self.rows(x, None):
            shape = (*outer_plates(), -1, 1)
            f = record("f", self.sample_f(x, sets).reshape(shape), event_dim=1)
            pyro.sample("y", self.likelihood(f, self.noise(x, sets).reshape(shape)))
        return None

    def latents(self) -> dict[str, torch.Size]:
        return {"hyper": torch.Size([_SHARED + 3 * len(self.seasons)])}

    def output_shape(self, x: Inputs) -> torch.Size:
        if rows.single(x, "A series").requires_grad and torch.is_grad_enabled():
            raise ValueError("The model of a series has no gradient with respect to x. Use method='exact'.")
        return torch.Size([1])

    def compared_columns(self, x: Tensor) -> Tensor:
        """Every forecast is novel in time, which would hide that another input is."""
        return x if self.num_inputs == 1 else x[:, torch.arange(x.shape[1]) != self.time]

    def footprint(self, x: Inputs) -> Footprint:
        return Footprint(self.num_states, 1)

    def log_evidence(self, hyper: Tensor, some: NDArray | slice = slice(None)) -> Tensor:
        """The log marginal likelihood of `some` training rows, under each of B rows of `hyper`, [B]."""
        values = hyper.cpu().numpy().T
        observed = self._rows(values, self.x[some], self.y[some], self.weights[some])
        return torch.from_numpy(kalman.log_evidence(self._dynamics(values), observed)).to(hyper)

    def edge(self, hyper: Tensor, direction: int) -> kalman.State:
        """The state at the last row or, with a direction of −1 and time reversed, at the first."""
        values = hyper.cpu().numpy().T
        observed = self._rows(values, self.x[::direction], self.y[::direction], self.weights[::direction])
        observed = observed._replace(time=direction * observed.time)
        return kalman.last_state(self._dynamics(values), observed)

    def marginals(self, x: Inputs, hyper: Tensor, last: kalman.State | None = None) -> Marginals:
        """The posterior of f at each row of `x`, under each of P rows of `hyper`, as [P, N, 1].

        `last` is what `edge` gives for the last row, which saves filtering the training rows for a forecast.
        """
        values = hyper.cpu().numpy().T
        dynamics = self._dynamics(values)
        asked = self._asked(values, x)
        found = np.empty((2, *asked.noise.shape))
        for direction, ahead in self._distances_beyond(asked).items():
            beyond = ahead > 0
            if beyond.any():
                state = last if last and direction == 1 else self.edge(hyper, direction)
                found[:, beyond] = kalman.forecast(dynamics, state, ahead[beyond], asked.design[beyond])
        inside = _in_order(asked.time, (asked.time >= self.ends[0]) & (asked.time <= self.ends[1]))
        if len(inside):
            found[:, inside] = kalman.smoothed(dynamics, self._among_training(values, asked, inside))
        mean = _by_set(found[0], hyper)
        variance = _by_set(found[1].clip(0), hyper)
        return Marginals(mean, variance, noise=_by_set(np.sqrt(asked.noise), hyper))

    def noise(self, x: Inputs, hyper: Tensor) -> Tensor:
        """The noise's standard deviation at each row, under each of P rows of `hyper`, as [P, N, 1]."""
        asked = self._asked(hyper.cpu().numpy().T, x)
        return _by_set(np.sqrt(asked.noise), hyper)

    def sample_f(self, x: Inputs, hyper: Tensor, last: kalman.State | None = None) -> Tensor:
        """One path of f across the rows of `x` for each of T rows of `hyper`, as [T, N, 1].

        `last` is as for `marginals`. Rows from before the series began have a path of their own.
        """
        values = hyper.cpu().numpy().T
        dynamics = self._dynamics(values)
        asked = self._asked(values, x)
        rng = np.random.default_rng(fresh_seed())
        paths = np.empty(asked.noise.shape)
        distances = self._distances_beyond(asked)
        since_start = _in_order(asked.time, asked.time >= self.ends[0])
        if (asked.time[since_start] <= self.ends[1]).any():  # then one path runs through the data and on
            together = self._among_training(values, asked, since_start)
            paths[since_start] = kalman.simulate_smoothed(dynamics, together, rng)
            del distances[1]
        for direction, ahead in distances.items():
            beyond = _in_order(ahead, ahead > 0)
            if len(beyond):
                state = last if last and direction == 1 else self.edge(hyper, direction)
                paths[beyond] = kalman.simulate(dynamics, state, ahead[beyond], asked.design[beyond], rng)
        return _by_set(paths, hyper)

    def settings(self) -> dict[str, object]:
        seasons = [[*season] for season in self.seasons]
        return {"num_inputs": self.num_inputs, "time": self.time, "step": self.step, "seasons": seasons}

    def _asked(self, hyper: NDArray, x: Inputs) -> kalman.Observations:
        inputs = rows.single(x, "A series").detach().cpu().numpy()
        return self._rows(hyper, inputs, np.full(len(inputs), np.nan), np.ones(len(inputs)))

    def _distances_beyond(self, asked: kalman.Observations) -> dict[int, NDArray]:
        """How far each row lies after the last training row (direction 1), and before the first (−1)."""
        return {1: asked.time - self.ends[1], -1: self.ends[0] - asked.time}

    def _among_training(
        self, hyper: NDArray, asked: kalman.Observations, some: NDArray
    ) -> kalman.Observations:
        """`some` of the asked rows and all the training rows, in order of time."""
        known = self._rows(hyper, self.x, self.y, self.weights)
        both = [np.concatenate([old, new[some]]) for old, new in zip(known, asked, strict=True)]
        order = both[0].argsort(kind="stable")
        return kalman.Observations(*(part[order] for part in both))

    def _time(self, x: NDArray) -> NDArray:
        return x[:, self.time] / self.step

    def _jump(self) -> float:
        """The usual change from one row to the next, around which the priors lie."""
        return max(float(np.diff(self.y).std()), 1e-3)

    def _rows(self, hyper: NDArray, x: NDArray, y: NDArray, weights: NDArray) -> kalman.Observations:
        time = self._time(x)
        trend = np.tile([1.0, 0.0, 1.0], (len(x), 1))
        waves = [season.waves(time) for season in self.seasons]
        # Going back from the last row, the noise's logarithm changes by one tilt in each part of the span.
        back = (self.ends[1] - time[:, None]) / np.ptp(self.ends) * _TILTS - np.arange(_TILTS)
        noise = 0.3 * self._jump() * np.exp(1.5 * hyper[0] + 0.5 * back.clip(0, 1) @ hyper[6:_SHARED])
        design = np.hstack([trend, *waves, np.delete(x, self.time, 1)])
        variance = (noise**2 + NOISE_FLOOR**2) / weights[:, None]
        return kalman.Observations(time, design, y[:, None], variance)

    def _dynamics(self, hyper: NDArray) -> kalman.Dynamics:
        """The prior over the state under B sets of hyperparameters, [H, B]. Each scale is log-normal."""
        jump = self._jump()
        span = np.ptp(self.ends)
        ones = np.ones(hyper.shape[1])
        zeros = np.zeros_like(ones)
        level_drift = 0.2 * jump * np.exp(1.5 * hyper[1])
        slope_drift = 0.5 * span**-1.5 * np.exp(2 * hyper[2])
        memory_scale = 0.3 * jump * np.exp(1.5 * hyper[3])
        memory_rate = np.exp(-1.5 * hyper[4]) / 5

        # The state holds the level, the slope, the memory, two waves for each harmonic, and the other inputs.
        scales = [3 * ones, 3 / span * ones, memory_scale]
        rates = [zeros, zeros, memory_rate]
        by_season = hyper[_SHARED:].reshape(-1, 3, len(ones))
        for season, (size, smoothness, drift) in zip(self.seasons, by_season, strict=True):
            amplitude = 0.5 * jump**0.5 * np.exp(1.5 * size)
            rate = np.exp(-2 * drift) / (300 * season.period)
            for harmonic in season.harmonics:
                scales += 2 * [amplitude * harmonic ** -(1 + 0.7 * smoothness)]
                rates += 2 * [rate]
        scales += (self.num_inputs - 1) * [0.3 * np.exp(hyper[5])]
        rates += (self.num_inputs - 1) * [zeros]
        return kalman.Dynamics(np.square(scales), np.array(rates), level_drift**2, slope_drift**2)


def _in_order(time: NDArray, chosen: NDArray) -> NDArray:
    """The positions of the `chosen` rows, by time."""
    positions = np.flatnonzero(chosen)
    return positions[time[positions].argsort(kind="stable")]


def _by_set(values: NDArray, hyper: Tensor) -> Tensor:
    """From the filter's [N, B] to [B, N, 1]."""
    return torch.from_numpy(values.T[..., None]).to(hyper)
