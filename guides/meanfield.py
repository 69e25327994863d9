"""The factorised Gaussian family."""

import math
from collections.abc import Collection
from typing import cast

import torch
from pyro.distributions import Independent, Normal, TorchDistribution
from torch import Tensor, nn
from torch.distributions import kl_divergence

from pyrobcnn import checks
from pyrobcnn.guides.network import NamedTensors, NetworkGuide
from pyrobcnn.models.networks.bayesian import BayesianNetwork
from pyrobcnn.passes.draws import Weights
from pyrobcnn.passes.gaussian_noise import GaussianNoise, local_weights
from pyrobcnn.passes.noise import Noise
from pyrobcnn.rows import Inputs


class MeanFieldGuide(NetworkGuide):
    """An independent Gaussian for each weight, which doubles the parameters.

    Training uses local reparameterisation for dense layers and Flipout for convolutions.

    Args:
        model: The model to guide.
        init_scale: The standard deviation at which each weight starts.
        kl_weight: Multiplies the KL. Below 1 the posterior is tempered, and the loss is no longer
            a bound on the evidence.
    """

    def __init__(self, model: BayesianNetwork, *, init_scale: float = 1e-2, kl_weight: float = 1.0) -> None:
        super().__init__(model)
        self.kl_weight = 0.0 if kl_weight == 0 else checks.positive("kl_weight", kl_weight)
        start = math.log(checks.positive("init_scale", init_scale))
        starts = {name: torch.full_like(w, start) for name, w in self.mean_weights().items()}
        self.log_scale = NamedTensors(starts)
        self._padding: dict[str, int] = {}
        for layer, module in model.net.named_modules():
            name = f"{layer}.weight"
            is_padded = isinstance(module, nn.Embedding) and module.padding_idx is not None
            if is_padded and name in model.weight_names:
                self._padding[name] = cast(int, module.padding_idx)

    def scales(self) -> dict[str, Tensor]:
        """The standard deviation of each weight, under its name in the network."""
        scales = {name: log_scale.exp() for name, log_scale in self.log_scale.by_name().items()}
        for name, row in self._padding.items():  # padding must add no noise, however much of it there is
            index = scales[name].new_full((1,), row, dtype=torch.long)
            scales[name] = scales[name].index_fill(0, index, 1e-9)
        return scales

    def distributions(self) -> dict[str, TorchDistribution]:
        scales = self.scales()
        return {
            name: Independent(Normal(loc, scales[name], validate_args=False), loc.ndim, validate_args=False)
            for name, loc in self.mean_weights().items()
        }

    def training_noise(self) -> Noise:
        return GaussianNoise(self.mean_weights(), self._variances())

    def extra_kl(self) -> Tensor | None:
        if self.kl_weight == 1:
            return None
        terms = [kl_divergence(q, self.model.prior(n)) for n, q in self.distributions().items()]
        return (self.kl_weight - 1) * torch.stack(terms).sum()

    def drawn_weights(self, x: Inputs, joint: bool) -> dict[str, TorchDistribution]:
        if joint:
            return self.distributions()
        local = local_weights(self.model.survey(x), set(self.model.weight_names))
        return {name: q for name, q in self.distributions().items() if name not in local}

    def prediction_noise(self, x: Inputs, num_draws: int, joint: bool) -> tuple[Weights, Noise]:
        """Draw the outputs of dense layers where that is exact, and the weights everywhere else."""
        stacked, _ = super().prediction_noise(x, num_draws, joint)
        local = {name: mean for name, mean in self.mean_weights().items() if name not in stacked}
        return stacked, GaussianNoise(local, self._variances())

    def by_moments(self, x: Inputs) -> Tensor:
        return self.carry(x, self.mean_weights(), self._variances())

    def noisy_layers(self) -> Collection[str]:
        return self.model.layers_of(self.model.weight_names)

    def settings(self) -> dict[str, object]:
        return {"kl_weight": self.kl_weight}

    def _variances(self) -> dict[str, Tensor]:
        return {name: scale.square() for name, scale in self.scales().items()}
