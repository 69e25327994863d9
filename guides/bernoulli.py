"""The Bernoulli family, which is dropout."""

from collections.abc import Collection, Iterable, Mapping

from torch import Tensor

from pyrobcnn import checks
from pyrobcnn.footprint import Footprint
from pyrobcnn.guides.masked import MaskedGuide
from pyrobcnn.models.networks.bayesian import BayesianNetwork
from pyrobcnn.passes.layers import running_order
from pyrobcnn.passes.noise import Noise
from pyrobcnn.passes.own_dropout import OwnDropout, dropout_rates, may_have_dropout
from pyrobcnn.passes.trial import DROPOUT
from pyrobcnn.rows import Inputs

_CHANNEL_RATE = 0.15  # neighbouring pixels make up for a dropped element, but not for a dropped map


class BernoulliGuide(MaskedGuide):
    """Dropout as a variational family. It has no more parameters than the plain network.

    Args:
        model: The model to guide.
        drop_prob: One rate, or a mapping from layer names to rates. The default is 0.5 for
            classification, as in the talk, and 0.05 for regression. By channel it is at most 0.15.
        layers: The conv and dense layers to mask, or modules that hold them. By default, all that
            have a prior but the heads (with `on="input"`, but the first).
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
            drop_prob = model.likelihood.default_drop_prob if isinstance(model, BayesianNetwork) else 0.5
            if by == "channel":
                drop_prob = min(drop_prob, _CHANNEL_RATE)
        super().__init__(model, drop_prob, layers, by, on)

    @staticmethod
    def from_dropout(model: BayesianNetwork) -> "BernoulliGuide":
        """Adopt the network's own dropout: modules, functions, and that in attention and RNNs.

        Args:
            model: A model whose network has dropout with a positive rate.

        Returns:
            A guide that keeps that dropout on in prediction, and adds no masks of its own.
        """
        return AdoptedDropoutGuide(model)

    def extra_kl(self) -> Tensor:
        return self.mask_kl(self.start_probs)


class AdoptedDropoutGuide(BernoulliGuide):
    """Masks where the network's own dropout is. The KL counts each towards the next layer's input.

    Without `inner`, dropout that runs only in training mode, as inside attention, is off in prediction.
    `rates` are those that a saved model had, which the network must have too.
    """

    def __init__(
        self, model: BayesianNetwork, *, inner: bool = True, rates: list[float] | None = None
    ) -> None:
        super().__init__(model, {}, on="input")
        self.inner = inner
        self.rates = dropout_rates(model.net)
        if rates not in (None, self.rates):
            raise ValueError(f"its dropout had the rates {rates}, and not {self.rates}")
        if not may_have_dropout(model.net):
            raise ValueError(
                "The network has no nn.Dropout layer or F.dropout call with a positive rate to adopt. "
                "Use BernoulliGuide(model) to add masks, and train with them."
            )
        keep_prob = 1.0
        for call in running_order(model.net):
            if isinstance(call, float):
                keep_prob *= 1 - checks.rate("The rate of the network's dropout", call)
            elif keep_prob < 1:
                self.start_probs[call] = 1 - keep_prob
                keep_prob = 1.0

    def noise(self, *, joint: bool) -> Noise:
        return OwnDropout(self.inner, shared=joint)

    def noisy_layers(self) -> Collection[str]:
        return (DROPOUT,)

    def check(self, x: Inputs) -> None:
        found = self.model.survey(x)
        if not found.has_dropout and not (self.inner and self.model.runner.inner_dropout(x)):
            raise ValueError(
                "The network never calls its dropout when it predicts, so there is none to adopt. "
                "Use BernoulliGuide(model) to add masks, and train with them."
            )
        if found.ignores_dropout:
            raise ValueError("The network drops in place, and ignores the result. Write h = dropout(h).")

    def footprint(self, x: Inputs, *, joint: bool) -> Footprint:
        if self.inner and self.model.runner.inner_dropout(x):
            return self.model.footprint(x, self.model.layer_names)
        return super().footprint(x, joint=joint)

    def settings(self) -> dict[str, object]:
        return {"inner": self.inner, "rates": self.rates}
