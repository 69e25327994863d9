"""The factorised VSSGP, which never forms a K × K matrix."""

from collections.abc import Callable

import torch
from pyro.distributions import Independent, Normal, TorchDistribution
from torch import Tensor, nn

from pyrobcnn.guides.base import Recipe
from pyrobcnn.guides.gp import NETWORK_RECIPE
from pyrobcnn.guides.spectral import SpectralGuide
from pyrobcnn.models.gp.spectral import SpectralGP


class FactorisedGuide(SpectralGuide):
    """An independent Gaussian for each amplitude. A step costs O(NK(Q + D)), and takes minibatches.

    The bound has a closed form for a Gaussian likelihood, and is sampled for any other.

    Args:
        model: A `SpectralGP` with any likelihood.
        frequencies: "gaussian", "point" or "fixed", as for `VSSGPGuide`.
        phases: "fixed" or "uniform", as for `VSSGPGuide`.
        restarts: How many starts `fit` tries. The default is 4 for one or two inputs, and 1 for more.
        backstop: Have `fit` end with a second GP, which takes over away from the data, and wherever else it
            predicts better. Without one, this is the talk's method alone. By default there is one, unless
            the frequencies are not Gaussian, or the model has a network and no additive noise.
        single_precision: Compute the [N, K] features in float32, which is twice as fast. The inputs are
            standardised first.
    """

    def __init__(
        self,
        model: SpectralGP,
        *,
        frequencies: str = "gaussian",
        phases: str = "fixed",
        restarts: int | None = None,
        backstop: bool | None = None,
        single_precision: bool = True,
    ) -> None:
        super().__init__(model, frequencies, phases, restarts, backstop)
        self.single_precision = single_precision
        self.a_loc = nn.Parameter(model.anchor.new_zeros(model.num_outputs, model.num_amplitudes))
        self.a_log_scale = nn.Parameter(torch.full_like(self.a_loc, -2.0))

    @property
    def working_dtype(self) -> torch.dtype:
        return torch.float32 if self.single_precision else super().working_dtype

    def reset(self, x: Tensor, y: Tensor, weights: Tensor | None) -> None:
        super().reset(x, y, weights)
        self.a_loc.zero_()
        self.a_log_scale.fill_(-2.0)

    def q_amplitudes(self) -> TorchDistribution:
        q = Normal(self.a_loc, self.a_log_scale.exp(), validate_args=False)
        return Independent(q, 2, validate_args=False)

    def readout(self) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
        loc, weight_variance = self._weights()
        second_moment = torch.addcmul(weight_variance, loc, loc)

        def moments(mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
            return mean @ loc, (mean * mean) @ weight_variance + variance @ second_moment

        return moments

    def estimate(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.model.likelihood.gaussian_noise() is not None:
            return self.moments(x)
        # Given a row's own draw of the features, f is Gaussian.
        x = self.model.standardise(x)
        loc, weight_variance = self._weights()
        hidden = self.q_features.features(self.model, self.working_dtype).sample(x)
        mean = hidden @ loc
        std = (hidden.square() @ weight_variance).clamp_min(1e-12).sqrt()
        f = mean + std * torch.randn_like(std)
        return self.model.in_target_units(x, f.to(x.dtype)), None

    def recipe(self) -> Recipe:
        if self.model.body is not None:
            return NETWORK_RECIPE
        return Recipe(lr=0.06, batch_size=512, steps=2500, min_epochs=10)

    def settings(self) -> dict[str, object]:
        return super().settings() | {"single_precision": self.single_precision}

    def _weights(self) -> tuple[Tensor, Tensor]:
        """The mean and variance of each feature's weight in f, [K, D]."""
        amplitude = self.model.amplitude()
        loc = self.a_loc * amplitude
        scale = self.a_log_scale.exp() * amplitude
        return loc.T.to(self.working_dtype), scale.square().T.to(self.working_dtype)
