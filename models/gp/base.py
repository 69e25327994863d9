"""What the sparse-spectrum GP and the GPyTorch baselines share: units, and a start from the data."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pyrobcnn import checks, rows
from pyrobcnn.likelihoods.base import Likelihood
from pyrobcnn.likelihoods.categorical import CategoricalLikelihood
from pyrobcnn.likelihoods.prediction import shaped
from pyrobcnn.models.base import Model
from pyrobcnn.models.gp.body import Body
from pyrobcnn.models.gp.periodogram import find_peaks
from pyrobcnn.models.scaling import mean_and_scale
from pyrobcnn.rows import Inputs
from pyrobcnn.sites import add_term, outer_plates

NOISE_FLOOR = 1e-4  # of the targets' spread. It keeps Cholesky safe on repeated rows and exact targets
_PERIODOGRAM_ROWS = 3000


class Start(NamedTuple):
    """Hyperparameters to start from, in standardised units. C counts the kernel's components."""

    lengthscale: Tensor  # [C, Q]
    frequency: Tensor  # [C, Q], which is 2π / period
    variance: Tensor  # [C]
    noise: Tensor  # [D], a standard deviation
    as_given: bool = False  # whether a user's kernel keeps its own values


class GaussianProcess(Model):
    """Takes and returns the user's units, and standardises them inside, in float64.

    y is standardised only under a likelihood that adds noise to f. `embed` turns the user's rows into the
    kernel's, which are the same unless the GP has a network. Its other methods take what that gives.
    """

    x_mean: Tensor
    x_scale: Tensor
    y_mean: Tensor
    y_scale: Tensor
    has_trend = False  # beside its kernel

    def __init__(
        self,
        num_inputs: int,
        num_outputs: int,
        likelihood: Likelihood,
        num_data: int | None,
        *,
        kernel: str,
        num_components: int | None,
        lengthscale: float | Sequence[float] | None,
        noise: float | None,
        linear_mean: bool,
        net: nn.Module | None,
    ) -> None:
        super().__init__(likelihood, num_data)
        self.unscaled = () if likelihood.is_additive else ("y",)
        self.num_inputs = checks.count("num_inputs", num_inputs)
        self.num_outputs = checks.count("num_outputs", num_outputs)
        self.kernel = kernel
        self.is_mixture = kernel == "spectral_mixture"
        if num_components not in (None, 1) and not self.is_mixture:
            raise ValueError("Only kernel='spectral_mixture' has several components.")
        if num_components is None:
            num_components = 3 if self.is_mixture else 1
        self.num_components = checks.count("num_components", num_components)
        self.given_noise = None if noise is None else checks.positive("noise", noise)
        self.given_lengthscale = None
        if lengthscale is not None:
            values = torch.as_tensor(lengthscale, dtype=torch.float64).flatten().tolist()
            if len(values) not in (1, num_inputs):
                raise ValueError(f"lengthscale must be one number, or {num_inputs}: one for each input.")
            self.given_lengthscale = [checks.positive("lengthscale", value) for value in values]
        self.register_buffer("x_mean", torch.zeros(num_inputs))
        self.register_buffer("x_scale", torch.ones(num_inputs))
        self.register_buffer("y_mean", torch.zeros(num_outputs))
        self.register_buffer("y_scale", torch.ones(num_outputs))
        self.linear_mean = linear_mean
        self.slope = nn.Parameter(torch.zeros(num_inputs, num_outputs), requires_grad=linear_mean)
        self.intercept = nn.Parameter(torch.zeros(num_outputs), requires_grad=linear_mean)
        self.body = None if net is None else Body(net, num_inputs, self.lock)
        if self.body is not None:
            self.to(self.body.anchor.device)

    @property
    def net(self) -> nn.Module | None:
        """The model's own copy of any network, which training changes."""
        return None if self.body is None else self.body.net

    @property
    def has_labels(self) -> bool:
        """Whether each row has one of several classes, and f an output for each."""
        return isinstance(self.likelihood, CategoricalLikelihood) and self.num_outputs > 1

    def tensor(self, values: Tensor) -> Tensor:
        """Move values to the model's device and precision, even if they are whole numbers."""
        return values.to(self.anchor)

    def inputs(self, x: Inputs) -> Inputs:
        """A network's rows keep their type, since it may take float32 images or the numbers of tokens."""
        if self.body is None:
            return super().inputs(x)
        return rows.each(lambda values: values.to(self.anchor.device), x)

    def output_shape(self, x: Inputs) -> torch.Size:
        if self.body is None:
            self.standardise(rows.single(x, "A GP")[:1])
        else:
            self.body.check(x)
        return torch.Size([self.num_outputs])

    def embed(self, x: Inputs, y: Tensor | None = None) -> Tensor:
        """The rows as the kernel compares them: the network's features, or without one `x` itself.

        Args:
            x: N rows.
            y: Their targets. With gradients on, these make the network's pass a training step.
        """
        if self.body is None:
            return rows.single(x, "A GP")
        train = self.training and y is not None and torch.is_grad_enabled()
        return self.tensor(self.body(rows.as_inputs(x, detach=False), train=train))

    def standardise(self, x: Inputs) -> Tensor:
        """The inputs as [N, Q], in the model's own units."""
        x = rows.single(x, "A GP")
        if x.shape[1:] != (self.num_inputs,) and not (x.ndim == 1 and self.num_inputs == 1):
            raise ValueError(
                f"The GP has {self.num_inputs} input(s), so x must have shape [rows, {self.num_inputs}], "
                f"but its rows have shape {list(x.shape[1:])}."
            )
        return (self.tensor(x).reshape(-1, self.num_inputs) - self.x_mean) / self.x_scale

    def standard_targets(self, y: Tensor) -> Tensor:
        """The targets as [N, D], in the model's own units."""
        return (shaped(self.tensor(y), [self.num_outputs]) - self.y_mean) / self.y_scale

    def residuals(self, x: Inputs, y: Tensor) -> Tensor:
        """What the mean function leaves of the targets, in standardised units."""
        return self.standard_targets(y) - (self.standardise(x) @ self.slope + self.intercept)

    def in_target_units(self, x: Tensor, f: Tensor) -> Tensor:
        """Add the mean function at the standardised `x` to `f`, and return to the units of y."""
        if self.linear_mean:
            f = f + x @ self.slope + self.intercept
        return torch.addcmul(self.y_mean, self.y_scale, f)

    def observe_moments(self, mean: Tensor, variance: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        """E[log N(y | f, noise²)] is the density at the mean of f, less variance / 2 noise²."""
        noise = self.likelihood.gaussian_noise()
        assert noise is not None
        spread = -0.5 * (variance / noise**2).sum(-1)
        add_term("spread", spread if weights is None else spread * self.tensor(weights))
        return self.observe(mean.expand(*outer_plates(), *mean.shape), y, weights)

    def require_all_rows(self, x: Inputs, name: str) -> None:
        """Raise if `x` is only a minibatch, which the method called `name` cannot train on."""
        if self.num_data is not None and rows.count(x) != self.num_data:
            raise ValueError(
                f"{name} needs all {self.num_data} rows in each step, but got {rows.count(x)}. "
                "For minibatches or several processes, use FactorisedGuide or SVGP."
            )

    def start(self, x: Inputs, y: Tensor, weights: Tensor | None = None) -> None:
        with torch.no_grad():
            self.apply_start(self.starts(self.embed(x), y, weights, 1)[0])

    def starts(self, x: Inputs, y: Tensor, weights: Tensor | None, count: int | None) -> list[Start]:
        """Take the units from the data, and propose up to `count` starts, the likeliest first."""
        inputs = self.tensor(rows.single(x, "A GP")).reshape(len(y), -1)
        _measure(inputs, weights, self.x_mean, self.x_scale)
        self.x_scale.clamp_(min=_least_scale(inputs if weights is None else inputs[weights > 0]))
        if self.likelihood.is_additive:
            targets = shaped(self.tensor(y), [self.num_outputs])
            _measure(targets, weights, self.y_mean, self.y_scale)
        elif self.likelihood.shifts_start:
            zeros = self.anchor.new_zeros(len(y), self.num_outputs)
            self.y_mean.copy_(self.likelihood.starting_shift(zeros, y))
        start = self.default_start()
        if (self.is_mixture or self.kernel == "periodic") and self.likelihood.is_additive:
            counted = slice(None) if weights is None else weights > 0
            start = self._with_periods(start, self.standardise(x)[counted], self.standard_targets(y)[counted])
        if self.given_lengthscale is not None:
            return [start] * (count or 1)
        if count is None:  # in many dimensions, no data set is dense enough for short length-scales
            count = 4 if self.num_inputs <= 2 and self.body is None else 1
        factors = torch.logspace(0, -1.5 if self.num_inputs <= 2 else -0.6, count)
        return [start._replace(lengthscale=start.lengthscale * factor) for factor in factors.tolist()]

    def default_start(self) -> Start:
        """The user's length-scales and noise, or else ones that suit standardised data."""
        ones = self.anchor.new_ones(self.num_components, self.num_inputs)
        lengthscale = math.sqrt(self.num_inputs) * ones * (5 if self.is_mixture else 1)
        if self.given_lengthscale is not None:
            lengthscale = ones * ones.new_tensor(self.given_lengthscale) / self.x_scale
        noise = torch.full_like(self.y_scale, 0.2)
        if self.given_noise is not None:
            noise = self.given_noise / self.y_scale
        variance = ones[:, 0] / self.num_components
        return Start(lengthscale, torch.zeros_like(ones), variance, noise)

    @torch.no_grad()
    def apply_start(self, start: Start) -> None:
        """Set the hyperparameters to a start, and the mean function to zero."""
        self.slope.zero_()
        self.intercept.zero_()
        noise = start.noise * self.y_scale
        floor = NOISE_FLOOR * self.y_scale
        self.likelihood.start_noise(noise, floor, given=self.given_noise is not None)

    def settings(self) -> dict[str, object]:
        return {
            "num_inputs": self.num_inputs,
            "num_outputs": self.num_outputs,
            "kernel": self.kernel,
            "num_components": self.num_components,
            "lengthscale": self.given_lengthscale,
            "noise": self.given_noise,
            "linear_mean": self.linear_mean,
            "num_data": self.num_data,
        } | ({} if self.net is None else {"net": self.net})

    def _with_periods(self, start: Start, x: Tensor, y: Tensor) -> Start:
        """Give each component a peak of the periodogram. Of several, the first may be left for the trend."""
        some = torch.randperm(len(x))[:_PERIODOGRAM_ROWS]
        first = int(self.num_components > 1 and not self.has_trend)
        peaks = find_peaks(x[some].cpu().numpy(), y[some, 0].cpu().numpy(), self.num_components - first)
        frequency = start.frequency.clone()
        variance = start.variance.clone()
        variance[0] = max(0.01, 1 - sum(peak.variance for peak in peaks))
        for component, peak in enumerate(peaks, first):
            frequency[component, peak.input] = peak.frequency
            variance[component] = max(peak.variance, 1e-6)
        return start._replace(frequency=frequency, variance=variance)


def _measure(values: Tensor, weights: Tensor | None, mean: Tensor, scale: Tensor) -> None:
    measured_mean, measured_scale = mean_and_scale(values, weights)
    mean.copy_(measured_mean)
    scale.copy_(measured_scale)


def _least_scale(x: Tensor) -> Tensor:
    """Half the usual size of each column's departures from its median, [Q].

    A column that is nearly always the same, as a rare flag is, has a tiny standard deviation. In those units,
    the few rows that differ would be far from every other row, however alike they were otherwise.
    """
    departures = x - x.median(0).values
    return (departures.square().sum(0) / (departures != 0).sum(0).clamp_min(1)).sqrt() / 2
