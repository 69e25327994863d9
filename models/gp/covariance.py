"""The kernel that a `SpectralGP`'s features approach as K grows, in closed form."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from pyrobcnn.models.gp.spectral import MATERN, SpectralGP
from pyrobcnn.models.gp.student_rows import StudentRows
from pyrobcnn.passes.activations import ACTIVATIONS

DRAWN_FEATURES = 64  # for each component of a drawn function
_FARTHEST = 60.0  # beyond e⁻⁶⁰, products of covariances would be slow subnormal numbers
# Σ weight · erf(slope · a) is tanh a to within 10⁻⁴, and the covariance of two erfs has a closed form.
_ERFS = ((0.161075, 0.514233), (0.583136, 0.815108), (0.255789, 1.280459))


@dataclass(frozen=True)
class Covariance:
    """A model's kind of kernel, under each of P sets of hyperparameters, in the model's standardised units.

    Attributes:
        model: Gives the kind of features, and the knots of any trend.
        degrees: 2ν for a Matérn-ν kernel, or 0 for the squared exponential. Only cosines use it.
        log_lengthscale: [P, C, Q].
        log_variance: [P, C].
        log_slope_variance: Of a linear function that is added, summed over the inputs, [P].
        frequency: [C, Q]. Only a spectral mixture uses it.
        log_trend_variance: [3], or [0] without a trend.
    """

    model: SpectralGP
    degrees: int
    log_lengthscale: Tensor
    log_variance: Tensor
    log_slope_variance: Tensor
    frequency: Tensor
    log_trend_variance: Tensor

    @classmethod
    def of(cls, model: SpectralGP) -> "Covariance":
        """Under the model's own hyperparameters."""
        trend = model.anchor.new_zeros(0) if model.trend is None else model.trend.log_variance
        no_slope = model.anchor.new_full((1,), -math.inf)
        degrees = MATERN.get(model.kernel, 0)
        return cls(
            model,
            degrees,
            model.log_lengthscale[None],
            model.log_variance[None],
            no_slope,
            model.frequency,
            trend,
        )

    @property
    def hyperparameters(self) -> tuple[Tensor, ...]:
        """Its tensors, in the constructor's order."""
        return (
            self.log_lengthscale,
            self.log_variance,
            self.log_slope_variance,
            self.frequency,
            self.log_trend_variance,
        )

    def __call__(self, x1: Tensor, x2: Tensor) -> Tensor:
        """The covariance of f between rows [N, Q] and rows [M, Q], as [P, N, M]."""
        total = self._slope_variance[:, None, None] * (x1 @ x2.T)
        for component in range(self.model.num_components):
            total = total + self._component(component, x1, x2)
        if self.model.trend is None:
            return total
        return total + self._trend_features(x1) @ self._trend_features(x2).T

    def diagonal(self, x: Tensor) -> Tensor:
        """The variance of f at each row, [P, N]."""
        squares = (x / self.log_lengthscale[:, :1].exp()).square().sum(2)
        variance = self.log_variance.exp().sum(1, keepdim=True) * self._shape(squares, squares, squares)
        variance = variance + self._slope_variance[:, None] * x.square().sum(1)
        return variance if self.model.trend is None else variance + self._trend_features(x).square().sum(1)

    def functions(self, num_draws: int) -> Callable[[Tensor], Tensor]:
        """Draw from the prior. Each function has its own features, so their covariance is exact.

        Returns:
            What gives their values at any rows, [S, P, N, D].
        """
        model = self.model
        like = self.log_variance
        shape = (num_draws, *like.shape, DRAWN_FEATURES)
        rows = like.new_empty(math.prod(shape), model.num_inputs)
        w = (StudentRows(self.degrees, rows).sample() if self.degrees else rows.normal_()).view(*shape, -1)
        b = like.new_empty(*shape[:2], math.prod(shape[2:]), 1)
        b = b.uniform_(0, 2 * math.pi) if model.features == "cos" else b.normal_()
        a = like.new_empty(*shape, model.num_outputs).normal_()
        slopes = like.new_empty(*shape[:2], model.num_inputs, model.num_outputs).normal_()
        trends = like.new_empty(*shape[:2], model.num_amplitudes - model.width, model.num_outputs).normal_()

        w = w / self.log_lengthscale.exp()[:, :, None] + self.frequency[:, None]
        a = a * (2 * self.log_variance.exp() / DRAWN_FEATURES).sqrt()[:, :, None, None]
        slopes = slopes * self._slope_variance.sqrt()[:, None, None]

        def at(x: Tensor) -> Tensor:
            hidden = ACTIVATIONS[model.features](w.flatten(2, 3) @ x.T + b)
            f = (a.flatten(2, 3).mT @ hidden).mT + x @ slopes
            return f if model.trend is None else f + self._trend_features(x) @ trends

        return at

    @property
    def _slope_variance(self) -> Tensor:
        return self.log_slope_variance.exp() / self.model.num_inputs

    def _component(self, component: int, x1: Tensor, x2: Tensor) -> Tensor:
        lengthscale = self.log_lengthscale[:, component, None].exp()
        scaled1 = x1 / lengthscale
        scaled2 = x2 / lengthscale
        squares1 = scaled1.square().sum(2, keepdim=True)
        squares2 = scaled2.square().sum(2, keepdim=True).mT
        variance = self.log_variance[:, component, None, None].exp()
        values = variance * self._shape(scaled1 @ scaled2.mT, squares1, squares2)
        if not self.model.is_mixture:
            return values
        frequency = self.frequency[component]
        return values * ((x1 @ frequency)[:, None] - x2 @ frequency).cos()

    def _shape(self, dot: Tensor, squares1: Tensor, squares2: Tensor) -> Tensor:
        """2 E[σ(w·x + b) σ(w·x′ + b)], from x·x′, ‖x‖² and ‖x′‖²."""
        if self.model.features == "relu":
            return arc_cosine(1 + dot, ((1 + squares1) * (1 + squares2)).sqrt())
        if self.model.features == "tanh":
            return _arc_sines(1 + dot, 1 + squares1, 1 + squares2)
        squared_distance = torch.add(squares1 + squares2, dot, alpha=-2)
        if not self.degrees:
            return (-0.5 * squared_distance.clamp(0, 2 * _FARTHEST)).exp()
        r = (self.degrees * squared_distance).clamp(1e-20, _FARTHEST**2).sqrt()
        polynomial = 1.0 if self.degrees == 1 else 1 + r if self.degrees == 3 else 1 + r + r**2 / 3
        return polynomial * (-r).exp()

    def _trend_features(self, x: Tensor) -> Tensor:
        trend = self.model.trend
        assert trend is not None
        return trend.features(x[:, 0]) * trend.amplitude(self.log_trend_variance)


def arc_cosine(dot: Tensor, norms: Tensor) -> Tensor:
    """2 E[relu(w·x) relu(w·x′)], from x·x′ and ‖x‖‖x′‖ (Cho and Saul)."""
    angle = (dot / norms).clamp(-1 + 1e-12, 1 - 1e-12).acos()
    return (norms * angle.sin() + (math.pi - angle) * dot) / math.pi


def _arc_sines(dot: Tensor, squares1: Tensor, squares2: Tensor) -> Tensor:
    """2 E[tanh(w·x) tanh(w·x′)], through Williams's E[erf(w·x) erf(w·x′)]."""
    total = torch.zeros_like(dot)
    for (weight1, slope1), (weight2, slope2) in product(_ERFS, _ERFS):
        norms = (0.5 / slope1**2 + squares1).sqrt() * (0.5 / slope2**2 + squares2).sqrt()
        angle = (dot / norms).clamp(-1 + 1e-12, 1 - 1e-12).acos()
        total = total + weight1 * weight2 * (math.pi / 2 - angle)
    return 4 / math.pi * total
