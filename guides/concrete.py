"""Concrete dropout (Gal, Hron and Kendall): the Bernoulli family with learned rates."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from pyrobcnn.guides.masked import MaskedGuide
from pyrobcnn.guides.network import NamedTensors
from pyrobcnn.models.networks.bayesian import BayesianNetwork
from pyrobcnn.passes.masks import Masks
from pyrobcnn.passes.noise import Noise


class ConcreteGuide(MaskedGuide):
    """Dropout that learns the rate of each masked layer.

    Training relaxes the masks so that the rates have a gradient. Prediction uses real Bernoulli masks at the
    learned rates, which `drop_probs` reports.

    Args:
        model: The model to guide.
        drop_prob: Where the rates start, above 0: one rate, or a mapping from layer names to rates.
        layers: The layers to mask, as for `BernoulliGuide`.
        by: "element" draws a mask for each activation, and "channel" one for each feature map.
        on: Mask a layer's "output" or its "input", as for `BernoulliGuide`.
    """

    def __init__(
        self,
        model: BayesianNetwork,
        drop_prob: float | Mapping[str, float] = 0.1,
        *,
        layers: str | Iterable[str] | None = None,
        by: str = "element",
        on: str | None = None,
    ) -> None:
        super().__init__(model, drop_prob, layers, by, on)
        if 0 in self.start_probs.values():
            raise ValueError("A learned drop_prob cannot start at 0. Start it above 0, say at 0.01.")
        starts = {name: (model.anchor + rate).logit() for name, rate in self.start_probs.items()}
        self.drop_logit = NamedTensors(starts)

    @property
    def drop_probs(self) -> dict[str, float]:
        return {name: rate.item() for name, rate in self._rates().items()}

    def training_noise(self) -> Noise:
        return Masks(self._rates(), self.by == "channel", self.on == "input")

    def extra_kl(self) -> Tensor:
        return self.mask_kl(self._rates())

    def _rates(self) -> dict[str, Tensor]:
        logits = self.drop_logit.by_name()
        return {name: torch.sigmoid(logit.clamp(-14, 14)) for name, logit in logits.items()}
