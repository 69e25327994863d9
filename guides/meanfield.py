"""The factorised Gaussian family."""

import math
from collections.abc import Collection
from typing import Any

import torch
from pyro.distributions import Independent, Normal, TorchDistribution
from torch import Tensor, nn
from torch.distributions import kl_divergence

from pyrobcnn import checks
from pyrobcnn.guides.base import Footprint
from pyrobcnn.guides.network import NamedTensors, NetworkGuide
from pyrobcnn.models.network import BayesianNetwork
from pyrobcnn.passes.draws import Weights
from pyrobcnn.passes.gaussian_noise import GaussianNoise
from pyrobcnn.passes.noise import Noise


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
        self.log_scale = NamedTensors({n: torch.full_like(w, start) for n, w in self.mean_weights().items()})

    def scales(self) -> dict[str, Tensor]:
        """The standard deviation of each weight, under its name in the network."""
        return {name: log_scale.exp() for name, log_scale in self.log_scale.by_name().items()}

    def distributions(self) -> dict[str, TorchDistribution]:
        scales = self.scales()
        return {
            name: Independent(Normal(loc, scales[name], validate_args=False), loc.ndim, validate_args=False)
            for name, loc in self.mean_weights().items()
        }

    def training_noise(self) -> Noise:
        return GaussianNoise(self.mean_weights(), self.scales())

    def extra_kl(self) -> Tensor | None:
        if self.kl_weight == 1:
            return None
        terms: list[Any] = [kl_divergence(q, self.model.prior(n)) for n, q in self.distributions().items()]
        return (self.kl_weight - 1) * torch.stack(terms).sum()

    def prediction_noise(self, x: Tensor, num_draws: int, joint: bool) -> tuple[Weights, Noise]:
        """Draw the outputs of dense layers where that is exact, and the weights everywhere else."""
        means, scales, local = self.mean_weights(), self.scales(), self._local_weights(x, joint)
        stacked = {
            name: torch.addcmul(loc, scales[name], loc.new_empty(num_draws, *loc.shape).normal_())
            for name, loc in means.items()
            if name not in local
        }
        return stacked, GaussianNoise({name: means[name] for name in local}, scales)

    def noisy_layers(self) -> Collection[str]:
        owners = {name.rpartition(".")[0] for name in self.model.weight_names}
        return owners if owners <= set(self.model.layer_names) else self.model.layer_names

    def footprint(self, x: Tensor, *, joint: bool) -> Footprint:
        local = self._local_weights(x, joint)
        drawn = sum(w.numel() for name, w in self.mean_weights().items() if name not in local)
        return super().footprint(x, joint=joint)._replace(per_draw=drawn)

    def settings(self) -> dict[str, Any]:
        return {"kl_weight": self.kl_weight}

    def _local_weights(self, x: Tensor, joint: bool) -> list[str]:
        """The weights and biases of the dense layers that see one vector a row, once."""
        survey, local = self.model.survey(x), []
        for name in () if joint else survey.on_vectors:
            layer = self.model.net.get_submodule(name)
            own = [key for key, _ in layer.named_parameters(prefix=name)]
            plain = type(layer) is nn.Linear and own
            if plain and all(key in survey.used_once and key in self.model.weight_names for key in own):
                local += own
        return local
