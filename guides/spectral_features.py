"""q over the frequencies and phases of a `SpectralGP`, and the features' moments under it."""

import math
from typing import NamedTuple

import pyro
import torch
from pyro.distributions import Delta, Normal, TorchDistribution
from torch import Tensor, nn
from torch.distributions import kl_divergence

from pyrobcnn import checks
from pyrobcnn.models.gp.spectral import SpectralGP
from pyrobcnn.models.gp.student_rows import GaussianRows
from pyrobcnn.models.gp.trend import Trend
from pyrobcnn.passes.activations import ACTIVATIONS, cos_moments, relu_moments, tanh_moments


class Features(NamedTuple):
    """Each feature's pre-activation is Gaussian, with a mean linear in x and a variance quadratic in it.

    Held as matrices, these give all moments through two matrix products, with no [N, K, Q] tensor.
    """

    kind: str
    linear: Tensor  # [Q + 1, K], on (x, 1)
    quadratic: Tensor | None  # [2Q + 1, K], on (x², x, 1); None for point frequencies
    half_width: Tensor | None  # [K], of uniform phases
    trend: Trend | None  # whose features follow the K, and are certain

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance of each feature, [N, K], before its amplitude."""
        mean, variance = self._random_moments(x)
        if self.trend is None:
            return mean, variance
        return self._with_trend(mean, x), nn.functional.pad(variance, (0, self.trend.width))

    def _with_trend(self, values: Tensor, x: Tensor) -> Tensor:
        if self.trend is None:
            return values
        return torch.cat([values, self.trend.features(x[:, 0]).to(values)], 1)

    def _random_moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, variance = self._preactivation(x)
        if variance is None:
            return ACTIVATIONS[self.kind](mean), mean.new_zeros(()).expand_as(mean)
        if self.kind == "cos":
            return cos_moments(mean, variance, self.half_width)
        if self.kind == "relu":
            return relu_moments(mean, variance)
        return tanh_moments(mean, variance)

    def sample(self, x: Tensor) -> Tensor:
        """The features, [N, K], with a draw of its own for each row."""
        value, variance = self._preactivation(x)
        if variance is not None:
            value = value + variance.clamp_min(1e-12).sqrt() * torch.randn_like(value)
        if self.half_width is not None:
            value = value + self.half_width * (2 * torch.rand_like(value) - 1)
        return self._with_trend(ACTIVATIONS[self.kind](value), x)

    def _preactivation(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        x = x.to(self.linear.dtype)
        affine = torch.cat([x, x.new_ones(len(x), 1)], 1)
        variance = None if self.quadratic is None else torch.cat([x * x, affine], 1) @ self.quadratic
        return affine @ self.linear, variance


class FeaturePosterior(nn.Module):
    """q(w) q(b | w). A cosine is written about a centre z, as cos(ω·(x − z) + c), so b = c − ω·z.

    Uncertainty in its frequency then fades a feature away from z, and not from the origin. The
    prior on b is uniform, so the shift costs no KL. ReLU and tanh units have a Gaussian b instead.
    """

    def __init__(self, model: SpectralGP, frequencies: str, phases: str) -> None:
        super().__init__()
        self.frequencies = checks.choice("frequencies", frequencies, ("gaussian", "point", "fixed"))
        self.phases = checks.choice("phases", phases, ("fixed", "uniform"))
        self.is_cos = model.features == "cos"
        self.is_gaussian = frequencies == "gaussian"
        if phases == "uniform" and not (self.is_cos and self.is_gaussian):
            raise ValueError("Uniform phases need cosine features and Gaussian frequencies.")

        def parameter(needed: bool, *shape: int) -> nn.Parameter | None:
            values = model.anchor.new_zeros(model.width, *shape)
            return nn.Parameter(values, requires_grad=frequencies != "fixed") if needed else None

        for name, value in {
            "w_loc": parameter(True, model.num_inputs),
            "w_log_scale": parameter(self.is_gaussian, model.num_inputs),
            "centre": parameter(self.is_gaussian and self.is_cos, model.num_inputs),
            "b_loc": parameter(True),
            "b_spread": parameter(phases == "uniform" or (self.is_gaussian and not self.is_cos)),
        }.items():
            self.register_parameter(name, value)
        self.reset(model, torch.randn(model.width, model.num_inputs).to(model.anchor))

    w_loc: Tensor
    w_log_scale: Tensor
    centre: Tensor | None
    b_loc: Tensor
    b_spread: Tensor | None  # the logit of an arc's share of the circle, or the log of a Gaussian's scale

    @torch.no_grad()
    def reset(self, model: SpectralGP, x: Tensor) -> None:
        """Means from the prior, small spreads, and centres on rows of the standardised `x`."""
        self.w_loc.copy_(model.prior("w").sample())
        if self.is_cos:
            self.b_loc.uniform_(0, 2 * math.pi)
        else:
            self.b_loc.normal_()
        for spread in (self.w_log_scale, self.b_spread):
            if spread is not None:
                spread.fill_(-2.0)
        if self.centre is not None:
            self.centre.copy_(x[torch.randint(len(x), (len(self.centre),))])

    def features(self, model: SpectralGP, dtype: torch.dtype) -> Features:
        """The features under q, as the matrices that give their moments, in that precision."""
        weights = model.input_weights(self.w_loc)
        linear = torch.cat([weights.T, self._shifted(self.b_loc, weights)[None]]).to(dtype)
        if not self.is_gaussian:
            return Features(model.features, linear, None, None, model.trend)
        v = (self.w_log_scale.exp() * model.inverse_lengthscale()).square()
        if self.centre is None:
            cross = torch.zeros_like(v)
            constant = self._b_scale().square()
        else:
            cross = -2 * v * self.centre
            constant = (v * self.centre.square()).sum(1)
        half_width = self._b_scale().to(dtype) if self.phases == "uniform" else None
        quadratic = torch.cat([v.T, cross.T, constant[None]]).to(dtype)
        return Features(model.features, linear, quadratic, half_width, model.trend)

    @property
    def has_point_phases(self) -> bool:
        """Whether each phase is learned as one value, which no KL pays for."""
        return self.is_gaussian and self.b_spread is None

    def spread_phases(self, half_width: Tensor) -> None:
        """Turn point phases into arcs about them, each at most the whole circle."""
        self.phases = "uniform"
        self.b_spread = nn.Parameter((half_width / math.pi).logit(eps=1e-9))

    def kl(self, model: SpectralGP) -> Tensor | float:
        """Of Gaussian frequencies and of their phases. Fixed features are part of the model, and owe none."""
        return kl_divergence(self._q_w(), model.prior("w")) + self._b_kl() if self.is_gaussian else 0.0

    def sample_sites(self, model: SpectralGP) -> tuple[Tensor, Tensor, Tensor]:
        """Sample "w" and "b". Returns them, and what their KL holds beyond what Pyro computes from them."""
        w = pyro.sample("w", self._q_w())
        b = self.draw_b(model, w)
        pyro.sample("b", Delta(b, event_dim=1, validate_args=False))
        # Pyro charges a point mass −log p. Phases owe their own KL instead, and point values none.
        extra = model.prior("b").log_prob(b) + self._b_kl()
        return w, b, extra if self.is_gaussian else extra + model.prior("w").log_prob(w)

    def draw_w(self, num_draws: int) -> Tensor:
        """Draw the frequencies, as [T, K, Q]."""
        return self._q_w().rsample(torch.Size([num_draws]))

    def draw_b(self, model: SpectralGP, w: Tensor) -> Tensor:
        """Draw the phases, [..., K], given the frequencies `w`, [..., K, Q]."""
        b = self.b_loc.expand(w.shape[:-1])
        if self.b_spread is not None:
            standard = 2 * torch.rand_like(b) - 1 if self.is_cos else torch.randn_like(b)
            b = b + self._b_scale() * standard
        if not self.is_cos:
            return b
        # The remainder can round up to 2π, which lies outside the prior.
        return self._shifted(b, model.input_weights(w)).remainder(2 * math.pi).remainder(2 * math.pi)

    def _q_w(self) -> TorchDistribution:
        if not self.is_gaussian:
            return Delta(self.w_loc, event_dim=2, validate_args=False)
        q = Normal(self.w_loc, self.w_log_scale.exp(), validate_args=False)
        return GaussianRows(q, 2, validate_args=False)

    def _shifted(self, phase: Tensor, weights: Tensor) -> Tensor:
        return phase if self.centre is None else phase - (weights * self.centre).sum(-1)

    def _b_scale(self) -> Tensor:
        assert self.b_spread is not None
        return math.pi * self.b_spread.sigmoid() if self.is_cos else self.b_spread.exp()

    def _b_kl(self) -> Tensor | float:
        if self.b_spread is None:
            return 0.0
        if self.is_cos:
            return -nn.functional.logsigmoid(self.b_spread).sum()  # Σ log(π / h)
        return (0.5 * (self._b_scale().square() + self.b_loc.square() - 1) - self.b_spread).sum()
