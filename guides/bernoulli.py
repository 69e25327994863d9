"""The Bernoulli family, which is dropout."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor

from pyrobcnn import checks
from pyrobcnn.guides.masked import MaskedGuide
from pyrobcnn.models.likelihoods import RegressionLikelihood
from pyrobcnn.models.network import BayesianNetwork
from pyrobcnn.passes.layers import running_order
from pyrobcnn.passes.masks import Masks
from pyrobcnn.passes.survey import DROPOUT


class BernoulliGuide(MaskedGuide):
    """Dropout as a variational family. It has no more parameters than the plain network.

    Args:
        model: The model to guide.
        drop_prob: One rate, or a mapping from layer names to rates. The default is 0.5 for
            classification, as in the talk, and 0.05 for regression.
        layers: The conv and dense layers to mask, or modules that hold them. By default, all that
            have a prior but the last (with `on="input"`, but the first).
        by: "element" draws a mask for each activation, and "channel" one for each feature map.
        on: Mask a layer's "output" or its "input". The default is the output, unless only the
            last layer has a prior.
    """

    def __init__(
        self,
        model: BayesianNetwork,
        drop_prob: float | Mapping[str, float] | None = None,
        *,
        layers: str | Iterable[str] | None = None,
        by: str = "element",
        on: str | None = None,
    ) -> None:
        if drop_prob is None:
            drop_prob = 0.05 if isinstance(getattr(model, "likelihood", None), RegressionLikelihood) else 0.5
        super().__init__(model, drop_prob, layers, by, on)

    @staticmethod
    def from_dropout(model: BayesianNetwork) -> "BernoulliGuide":
        """Adopt the dropout that the network already has, as modules or as `F.dropout` calls."""
        return AdoptedDropoutGuide(model)

    def training_noise(self) -> Masks:
        return self.masks()

    def extra_kl(self) -> Tensor:
        return self.mask_kl(self.start_probs)


class AdoptedDropoutGuide(BernoulliGuide):
    """Masks where the network's own dropout is. The KL counts each towards the next layer's input."""

    def __init__(self, model: BayesianNetwork) -> None:
        super().__init__(model, {}, on="input")
        order = running_order(model.net)
        if not any(isinstance(call, float) and call > 0 for call in order):
            raise ValueError(
                "The network has no nn.Dropout layer or F.dropout call with a positive rate to adopt. "
                "Use BernoulliGuide(model) to add masks, and train with them."
            )
        keep_prob = 1.0
        for call in order:
            if isinstance(call, float):
                keep_prob *= 1 - checks.rate("The rate of the network's dropout", call)
            elif keep_prob < 1:
                self.start_probs[call], keep_prob = 1 - keep_prob, 1.0

    def masks(self, *, shared: bool = False) -> Masks:
        return Masks({}, own_dropout=True, shared=shared)

    def noisy_layers(self) -> Collection[str]:
        return (DROPOUT,)

    def check(self, x: Tensor) -> None:
        if not self.model.survey(x).has_dropout:
            raise ValueError(
                "The network never calls its dropout when it predicts, so there is none to adopt. "
                "Call it whatever `self.training` is, or use BernoulliGuide(model)."
            )

    def settings(self) -> dict[str, Any]:
        return {}
