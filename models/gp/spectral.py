"""The sparse-spectrum GP: a kernel replaced by K random features."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import pyro
import torch
from pyro.distributions import Independent, TorchDistribution, Uniform
from torch import Tensor, nn

from pyrobcnn import checks
from pyrobcnn.footprint import Footprint
from pyrobcnn.likelihoods.base import Likelihood
from pyrobcnn.likelihoods.named import resolve
from pyrobcnn.models.gp.base import GaussianProcess, Start
from pyrobcnn.models.gp.student_rows import StudentRows
from pyrobcnn.models.gp.trend import Trend
from pyrobcnn.models.priors import IsotropicNormal
from pyrobcnn.passes.activations import ACTIVATIONS
from pyrobcnn.rows import Inputs
from pyrobcnn.sites import Received, expose, outer_plates

_FEWEST_FEATURES = 50
_MOST_FEATURES = 400
_MOST_ON_A_NETWORK = 100  # which has done most of the work
_ROWS_A_FEATURE = 50
MATERN = {"matern12": 1, "matern32": 3, "matern52": 5}  # the degrees of freedom of each one's spectrum


@dataclass(frozen=True)
class RowwiseF:
    """A guide's hint. For given rows: f's mean and variance, or a draw of f for each row and no variance."""

    estimate: Callable[[Tensor], tuple[Tensor, Tensor | None]]


class SpectralGP(GaussianProcess):
    """f(x) = Σ_k a_k √(2σ²/K) cos((w_k/ℓ + 2π/p)·x + b_k), with the sites "w", "b" and "a".

    Args:
        num_inputs: Q.
        num_outputs: The width of f: the number of targets, or of classes.
        num_features: K, for each component of the kernel. The default is one for every 50 rows that it is
            first trained on, but from 50 to 400, or to 100 with a `net`.
        kernel: "squared_exponential", "matern12", "matern32", "matern52" or "spectral_mixture".
        num_components: Of a spectral mixture. The default is 3: a trend and two periods.
        features: "cos", or "relu" or "tanh" for a network with one hidden layer.
        linear_mean: Add a learned linear function of x.
        trend: Add a level and a slope that drift along the first input, so that forecasts widen.
        likelihood: Any that `BayesianNetwork` takes. Only "gaussian" has closed forms.
        lengthscale: Where the length-scales start, in the units of x. By default `fit` tries several.
        noise: Where the noise's standard deviation starts, in the units of y.
        num_data: The number of training rows. `fit` fills it in; plain SVI needs it.
        net: A network that gives Q features for each row, which are then the kernel's inputs. The model
            trains a copy, with point estimates for its weights and a bound on each layer's spectral norm.
    """

    def __init__(
        self,
        num_inputs: int,
        num_outputs: int = 1,
        *,
        num_features: int | None = None,
        kernel: str = "squared_exponential",
        num_components: int | None = None,
        features: str = "cos",
        linear_mean: bool = False,
        trend: bool = False,
        likelihood: str | Likelihood = "gaussian",
        lengthscale: float | Sequence[float] | None = None,
        noise: float | None = None,
        num_data: int | None = None,
        net: nn.Module | None = None,
    ) -> None:
        if callable(kernel):
            raise ValueError(
                "SpectralGP takes a kernel's name. For a GPyTorch kernel, use ExactGP, SGPR or SVGP."
            )
        super().__init__(
            num_inputs,
            num_outputs,
            resolve(likelihood, lambda: checks.count("num_outputs", num_outputs)),
            num_data,
            kernel=checks.choice("kernel", kernel, ("squared_exponential", *MATERN, "spectral_mixture")),
            num_components=num_components,
            lengthscale=lengthscale,
            noise=noise,
            linear_mean=linear_mean,
            net=net,
        )
        self._is_sized = num_features is not None
        self.num_features = (
            _FEWEST_FEATURES if num_features is None else checks.count("num_features", num_features)
        )
        self.size_features()
        self.features = checks.choice("features", features, ACTIVATIONS)
        if kernel != "squared_exponential" and features != "cos":
            raise ValueError(f"The {kernel} kernel is made of cosines. Use features='cos'.")
        self.has_trend = trend
        self.trend = Trend() if trend else None
        shape = (self.num_components, num_inputs)
        self.log_lengthscale = nn.Parameter(torch.zeros(shape))
        self.frequency = nn.Parameter(torch.zeros(shape), requires_grad=self.is_mixture)
        self.log_variance = nn.Parameter(torch.zeros(self.num_components))
        self.to(self.anchor.device, torch.float64)
        self.apply_start(self.default_start())

    @property
    def lengthscale(self) -> Tensor:
        """The length-scales, [components, Q], in the units of x."""
        return (self.log_lengthscale.exp() * self.x_scale).detach()

    @property
    def period(self) -> Tensor:
        """The periods, [components, Q], in the units of x. They are infinite but for a spectral mixture."""
        return (2 * math.pi * self.x_scale / self.frequency.abs()).detach()

    @property
    def width(self) -> int:
        """The number of features in all components together."""
        return self.num_components * self.num_features

    @property
    def num_amplitudes(self) -> int:
        """The number of amplitudes for each output: one for each feature, and then those of any trend."""
        return self.width + (0 if self.trend is None else self.trend.width)

    def size_features(self) -> None:
        """Once the rows are first counted, choose K, unless the user has. It then stays, as guides need."""
        if not self._is_sized and self.num_data is not None:
            most = _MOST_FEATURES if self.body is None else _MOST_ON_A_NETWORK
            self.num_features = min(max(self.num_data // _ROWS_A_FEATURE, _FEWEST_FEATURES), most)
            self._is_sized = True

    def forward(
        self, x: Inputs | None, y: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor | None:
        """The Pyro model.

        Args:
            x: The inputs, [N, Q], or None to sample only "w", "b" and "a".
            y: The targets to observe. Without them, "y" is sampled.
            weights: How much each row counts, [N].

        Returns:
            f, [N, D], in the units of y and after the dimensions of any outer plates.
        """
        self.size_features()
        with Received(RowwiseF) as received:
            drawn = {site: pyro.sample(site, self.prior(site)) for site in "wba"}
        if x is None:
            return None
        expose("model", self.point_parameters())
        x = self.embed(x, y)
        outer = outer_plates()
        with self.rows(x, y, whole=received.conditioned):
            if received.hint is None or y is None:
                return self.observe(self.f_of_sites(x, drawn), y, weights)
            f, variance = received.hint.estimate(x)
            if variance is None:
                return self.observe(f.expand(*outer, *f.shape), y, weights)
            return self.observe_moments(f, variance, y, weights)

    def latents(self) -> dict[str, torch.Size]:
        shapes = {
            "w": (self.width, self.num_inputs),
            "b": (self.width,),
            "a": (self.num_outputs, self.num_amplitudes),
        }
        return {site: torch.Size(shape) for site, shape in shapes.items()}

    def prior(self, site: str) -> TorchDistribution:
        """The prior of the frequencies "w", the phases "b" or the amplitudes "a"."""
        zeros = self.anchor.expand(self.latents()[site])
        if site == "b" and self.features == "cos":
            phases = Uniform(zeros, zeros + 2 * math.pi, validate_args=False)
            return Independent(phases, 1, validate_args=False)
        if site == "w" and self.kernel in MATERN:
            return StudentRows(MATERN[self.kernel], zeros)
        return IsotropicNormal(1.0, zeros)

    def outputs(self, x: Inputs, values: Mapping[str, Tensor]) -> Tensor:
        return self.f(self.embed(x), values)

    def f_of_sites(self, x: Tensor, drawn: Mapping[str, Tensor]) -> Tensor:
        """f, [*outer plates, N, D], from the values that Pyro gave the sites."""
        outer = outer_plates()
        values = {site: _with_batch(drawn[site], shape, outer) for site, shape in self.latents().items()}
        return self.f(x, values)

    def f(self, x: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        """Compute f, [..., N, D], from w [..., K, Q], b [..., K] and a [..., D, K]."""
        x = self.standardise(x)
        preactivation = x @ self.input_weights(values["w"]).mT + values["b"][..., None, :]
        hidden = ACTIVATIONS[self.features](preactivation)
        if self.trend is not None:
            trend = self.trend.features(x[:, 0]).expand(*hidden.shape[:-1], -1)
            hidden = torch.cat([hidden, trend], -1)
        weights = values["a"] * self.amplitude()
        return self.in_target_units(x, hidden @ weights.mT)

    def footprint(self, x: Inputs) -> Footprint:
        size = self.num_amplitudes
        return Footprint(size, size, per_draw=size * (self.num_inputs + self.num_outputs))

    def inverse_lengthscale(self) -> Tensor:
        """1/ℓ for each feature and input, [K, Q], in standardised units."""
        return self._per_feature((-self.log_lengthscale).exp())

    def input_weights(self, w: Tensor) -> Tensor:
        """w/ℓ + 2π/p, which multiplies the standardised x."""
        scaled = w * self.inverse_lengthscale()
        return scaled + self._per_feature(self.frequency) if self.is_mixture else scaled

    def amplitude(self) -> Tensor:
        """√(2σ²/K) for each feature, and then the trend's."""
        own = self._per_feature((0.5 * self.log_variance).exp() * math.sqrt(2 / self.num_features))
        return own if self.trend is None else torch.cat([own, self.trend.amplitude(self.trend.log_variance)])

    def starts(self, x: Inputs, y: Tensor, weights: Tensor | None, count: int | None) -> list[Start]:
        found = super().starts(x, y, weights, count)
        if self.trend is not None:
            self.trend.start(self.standardise(x)[:, 0])
        return found

    @torch.no_grad()
    def apply_start(self, start: Start) -> None:
        self.log_lengthscale.copy_(start.lengthscale.log())
        self.frequency.copy_(start.frequency)
        self.log_variance.copy_(start.variance.log())
        super().apply_start(start)
        if self.trend is not None:
            self.trend.restart()

    def settings(self) -> dict[str, object]:
        return super().settings() | {
            "num_features": self.num_features,
            "features": self.features,
            "likelihood": self.likelihood,
            "trend": self.has_trend,
        }

    def _per_feature(self, per_component: Tensor) -> Tensor:
        return per_component.repeat_interleave(self.num_features, dim=0, output_size=self.width)


def _with_batch(value: Tensor, event_shape: torch.Size, outer: torch.Size) -> Tensor:
    """Pyro leaves a dimension for the rows' plate in some draws and not in others. Take it out."""
    return value.reshape(-1, *event_shape).expand(outer.numel(), *event_shape).reshape(*outer, *event_shape)
